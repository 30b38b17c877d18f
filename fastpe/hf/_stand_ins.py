"""Old names, kept because patched models that earlier releases pickled refer to them."""

from ._proxies import Replacement, Replacements

Way, Ways = Replacement, Replacements
