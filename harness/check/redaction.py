"""Takes paths, the user's and the host's names, and secrets out of error messages and logs."""

import contextlib
import getpass
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

_FREE_TEXT = ("error", "log", "variables")  # Keys of the result. All its other text is harness's or a version.
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 6
_ADDRESS_PASSWORD = r"(?<=://)[^\s/@]+(?=@)"
_REST_OF_PATH = r"""[^\s"'`,;:()<>]"""
_ABSOLUTE_PATH = rf"(?<![\w./>-])/{_REST_OF_PATH}+"


class Redactor:
    def __init__(self, scratch: Path) -> None:
        """Files in `scratch` and in Python's packages keep their relative paths, which a traceback needs."""
        folders = {str(Path(folder).absolute()): "<python>" for folder in sys.path if folder}
        folders |= {str(scratch): "<scratch>"}
        private = {os.path.expanduser("~"), str(Path.cwd())} - folders.keys()
        names = {socket.gethostname(), socket.gethostname().partition(".")[0], Path(os.path.expanduser("~")).name}
        with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
            names.add(getpass.getuser())
        secrets = {value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}

        def longest_first(texts: Any) -> list[str]:
            return sorted((text for text in texts if text.strip("/")), key=len, reverse=True)

        self._rules = [
            *((re.escape(secret), "<secret>") for secret in longest_first(secrets) if len(secret) >= _SHORTEST_SECRET),
            (_ADDRESS_PASSWORD, "<secret>"),
            *(
                (
                    rf"{re.escape(folder)}(?![\w.-])" + f"{_REST_OF_PATH}*" * (folder in private),
                    folders.get(folder, "<path>"),
                )
                for folder in longest_first({*folders, *private})
            ),
            (_ABSOLUTE_PATH, "<path>"),
            *((rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>") for name in longest_first(names)),
        ]

    def text(self, text: str) -> str:
        for pattern, replacement in self._rules:
            text = re.sub(pattern, replacement, text)
        return text

    def result(self, value: Any, is_free_text: bool = False) -> Any:
        """Returns a copy of the check's result, or of a part of it, that is fit to publish."""
        if isinstance(value, dict):
            return {key: self.result(part, is_free_text or key in _FREE_TEXT) for key, part in value.items()}
        if isinstance(value, list):
            return [self.result(part, is_free_text) for part in value]
        return self.text(value) if is_free_text and isinstance(value, str) else value
