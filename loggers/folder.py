"""The base class of the loggers that write to `save_dir/name/version_N`."""

import itertools
import os
import re
import secrets
import zlib
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.utils.files import exists, is_inside, list_names, make_folder, open_file, resolve
from treadle.utils.messages import describe

from . import files
from .logger import Logger, Params
from .values import plain_params

HPARAMS_FILE = "hparams.yaml"


class FolderLogger(Logger):
    """Claims a run's folder, keeps its `hparams.yaml`, and finds it again on a resume.

    A fit and a later `test` may write to one folder, so each run labels what it writes with a random *run
    tag*. A resume inherits the tag, and rolls back only what has that tag and came after the checkpoint.
    """

    def __init__(
        self, save_dir: str | os.PathLike[str], name: str | None, version: int | str | None, prefix: str
    ) -> None:
        if not isinstance(save_dir, str | os.PathLike):
            raise TypeError(f"save_dir must be a path or a URL, not {describe(save_dir)}.")
        self._save_dir = os.path.expanduser(os.path.expandvars(save_dir))
        self._name = name or ""
        self._given_version = self._version = version
        self._claimed = version is not None
        self._prefix = prefix
        self._run_tag: str | None = None
        self._resume_position: Any = None
        self._has_run = self._is_open = self._is_borrowing = False
        self._file_writes = files.Writes()
        self.hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        """The experiment's name, which is its folder under `save_dir`."""
        return self._name

    @property
    def version(self) -> int | str:
        """The given version, or the next free number, which is claimed when writing begins."""
        if self._version is None and self._handover_key in os.environ:
            self._version, self._claimed = int(os.environ.pop(self._handover_key)), True
        if self._version is None:
            found = [re.fullmatch(r"version_(\d+)", name) for name in list_names(resolve(self.root_dir))]
            self._version = max((int(match[1]) + 1 for match in found if match), default=0)
        return self._version

    @property
    def given_version(self) -> int | str | None:
        """The version that the user chose, as an argument or by overriding `version`."""
        return self._given_version if type(self).version is FolderLogger.version else self.version

    @property
    def save_dir(self) -> str:
        """The folder that holds all experiments."""
        return self._save_dir

    @property
    def root_dir(self) -> str:
        """The folder that holds this experiment's runs."""
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        """This run's folder."""
        return self.version_dir

    @property
    def version_dir(self) -> str:
        """The folder that the version names. `log_dir` is this, or lies inside it."""
        return self.folder_of(self.version)

    def folder_of(self, version: int | str) -> str:
        """The folder that this logger would use for a version."""
        return os.path.join(self.root_dir, version if isinstance(version, str) else f"version_{version}")

    @property
    def _handover_key(self) -> str:
        return f"TREADLE_VERSION_{zlib.crc32(os.fsencode(type(self).__name__ + resolve(self.root_dir)))}"

    def _path(self, name: str = "") -> str:
        return os.path.join(resolve(self.log_dir), name)

    def open(self) -> dict[str, Any]:
        """Claim the folder. No other run gets it, even one that starts in the same instant."""
        self._is_on_other_rank = False
        if not self._is_open:  # Once for each run, so that training never waits for an object store.
            while self.given_version is None and not self._claim(resolve(self.version_dir)):
                self._version = int(self.version) + 1
            make_folder(self._path())
            self._is_open = True
        self._run_tag = self._run_tag or secrets.token_hex(4)
        return {"version": self.version}

    def _claim(self, folder: str) -> bool:
        """Try to become the folder's first writer, and return whether this logger has a folder now."""
        if not self._claimed:
            make_folder(folder)
            # A file, because object stores have no folders to create exclusively.
            with suppress(FileExistsError):
                with open_file(f"{folder}/{HPARAMS_FILE}", "xb") as file:
                    file.write(b"{}\n")
                self._claimed = True
        return self._claimed

    def has_folder_of(self, state: dict[str, Any]) -> bool:
        """Whether this logger's folder exists, and has the name and version of the one in a `state_dict`."""
        is_namesake = (state.get("name"), state.get("version")) == (self.name, self.version)
        return is_namesake and exists(resolve(self.version_dir))

    def move_to_new_folder(self) -> None:
        """Leave this folder to the run that wrote it, before a fork of that run begins."""
        self._close()
        self._is_open, self._run_tag, self._resume_position, self.hparams = False, None, None, {}
        if self.given_version is None:
            self._version, self._claimed = None, False
            return
        if type(self).version is not FolderLogger.version:
            raise ValueError(
                f"This run would log to its parent's folder, {self.version_dir}. Have "
                f"{type(self).__name__}.version return another version."
            )
        stem = os.path.basename(self.version_dir)
        for number in itertools.count(1):
            self._version, self._claimed = f"{stem}-v{number}", False
            if self._claim(resolve(self.version_dir)):
                return

    def borrow_folder(self, folder: str) -> None:
        """For one evaluation, write to this folder within a run's, and not to a new version.

        Nothing changes if the logger has a version already, or if the folder is outside its `root_dir`.
        """
        root = resolve(self.root_dir)
        if self._version is None and self.given_version is None and is_inside(folder, root):
            self._version = folder.removeprefix(os.path.join(root, ""))
            self._claimed = self._is_borrowing = True

    def return_folder(self) -> None:
        """Undo `borrow_folder`. The next run calls this, so that `log_dir` can be read until then."""
        if self._is_borrowing:
            self._is_borrowing = False
            self.move_to_new_folder()

    def hand_over(self) -> None:
        """If the script has already logged, keep that folder for the ranks and remove what was logged.

        The ranks run the script again, so they would otherwise log the same things to a second folder.
        """
        if self._version is None or self._has_run:
            return
        self.open()
        self._close()
        self._roll_back(None)
        self.finalize("success")
        if self._given_version is None:
            os.environ[self._handover_key] = str(self.version)

    def adopt(self, version: int | str | None) -> None:
        """Take over the folder that rank 0 has claimed, so that later runs log there too."""
        self._version, self._claimed = version, True

    def follow(self, identity: dict[str, Any]) -> None:
        """Name rank 0's folder, and write nothing."""
        super().follow(identity)
        self._version = identity.get("version", self._version)

    def log_hyperparams(self, params: Params) -> None:
        """Add to `hparams.yaml`."""
        if self._should_write:
            self.hparams = self.hparams | plain_params(params)
            self.open()
            url = self._path(HPARAMS_FILE)
            self._file_writes.run(url, partial(_merge_hparams, url, self.hparams))

    def finalize(self, status: str) -> None:
        """Close the files. Later logging goes on in the same folder."""
        self.save()
        self._finish_writing(status)
        self._run_tag = self._resume_position = None
        self._has_run, self._is_open = True, False

    def _finish_writing(self, status: str) -> None:
        self._close()
        self._file_writes.close(status)

    def state_dict(self) -> dict[str, Any]:
        """The folder's name, and how much this run has written there."""
        if not self._should_write:
            return {}
        self._start_writing()
        folder = {"name": self.name, "version": self.version, "mark": self._run_tag}
        return folder | {"hparams": self.hparams, "written": self._log_position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the checkpoint's folder, unless this logger was given another name or version."""
        if state.get("name") != self.name or not self.may_take_version(state["version"]):
            return
        self._close()
        self._is_open = False
        self._version, self._run_tag, self._claimed = state["version"], state["mark"], True
        self.hparams, self._resume_position = state["hparams"], state["written"]

    def may_take_version(self, version: int | str) -> bool:
        """Whether a resume may continue the folder of this version.

        Any will do if the user gave none. Otherwise it must be the user's, or one that `move_to_new_folder`
        derived from it.
        """
        given = self.given_version
        stem = given if isinstance(given, str) else f"version_{given}"
        return given in (None, version) or bool(re.fullmatch(rf"{re.escape(stem)}(-v\d+)+", str(version)))

    def _start_writing(self) -> None:
        """Open the folder and, on a resume, roll the log back to the checkpoint's position.

        This waits for the first write. A resume with nothing left to do writes nothing, and must keep the
        points that the run logged after its last checkpoint.
        """
        self.open()
        written, self._resume_position = self._resume_position, None
        if written is not None:
            self._roll_back(written)

    @abstractmethod
    def _log_position(self) -> Any:
        """Return how much this run has written, in a form that `_roll_back` understands."""

    @abstractmethod
    def _roll_back(self, written: Any) -> None:
        """Remove what this run wrote after the position `written`; with `None`, all that it wrote."""

    @abstractmethod
    def _close(self) -> None:
        """Flush and close the open files."""


def _merge_hparams(url: str, hparams: dict[str, Any]) -> None:
    import yaml

    merged = yaml.safe_load(files.read(url) or b"{}") | hparams
    files.replace(url, yaml.safe_dump(merged, encoding="utf-8", allow_unicode=True, sort_keys=False))
