"""The small language that parts are written in. Imported only to compile."""
