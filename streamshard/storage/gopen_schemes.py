"""The URL schemes that are delegated to the handlers in webdataset's `gopen_schemes`."""

import os
import sys
from importlib import import_module

_WEBDATASET_ONLY_SCHEMES = ("ais", "ftps", "scp", "htgs")
_SUPERSEDED_HANDLERS = {
    "http": "gopen_curl",
    "https": "gopen_curl",
    "sftp": "gopen_curl",
    "gs": "gopen_gsutil",
    "hf": "gopen_hf",
}
"""webdataset's default handlers for the schemes that are read natively, with ranges and retries."""
_IS_AIS_CONFIGURED = "USE_AIS_FOR" in os.environ  # webdataset registers the schemes in it when it is imported.


def is_gopen_scheme(scheme: str) -> bool:
    """Return whether `scheme` has a handler that a user registered, or a default one without a native equivalent."""
    # Importing webdataset imports torch, and no handler can have been registered before that import.
    module = import_module("webdataset.gopen") if _IS_AIS_CONFIGURED else sys.modules.get("webdataset.gopen")
    if module is None:
        return scheme in _WEBDATASET_ONLY_SCHEMES
    handler = getattr(module, "gopen_schemes", {}).get(scheme)
    return handler is not None and handler is not getattr(module, _SUPERSEDED_HANDLERS.get(scheme, ""), None)
