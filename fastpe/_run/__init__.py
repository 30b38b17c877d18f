"""Decides where and how a request runs: dispatch, replay, checks and transfers."""
