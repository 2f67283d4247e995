"""Reads many image files side by side, and names those that cannot be decoded."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from dermadapt.errors import counted, short_list
from dermadapt.reading.decoding import UnreadableImageError, decode_square
from dermadapt.threads import in_threads

T = TypeVar("T")


def find_faults(paths: Sequence[str]) -> dict[str, str]:
    """What is wrong with each file that cannot be decoded."""

    def fault(path: str, one_at_a_time: Executor) -> str:
        try:
            decode_square(path, 1, one_at_a_time)
        except UnreadableImageError as error:
            return str(error)
        return ""

    found = zip(paths, for_each_file(fault, paths, "Checking images"), strict=True)
    return {path: cause for path, cause in found if cause}


def describe_faults(name: str, faults: Mapping[str, str]) -> str:
    """One message for all of a domain's bad files."""
    named = [f"{path} ({cause})" for path, cause in faults.items()]
    return (
        f"{counted(len(faults), 'image')} of {name} cannot be read: {short_list(named)}. "
        "Restore each, save it as JPEG or PNG, or leave it out."
    )


def for_each_file(
    read: Callable[[str, Executor], T], paths: Sequence[str], description: str
) -> list[T]:
    """Map `read` over the files. It also gets a single thread, on which to decode large ones."""
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as one_at_a_time:
        # Pillow warns of odd tags and of sizes below our limit. Neither needs the user.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        return list(in_threads(lambda path: read(path, one_at_a_time), paths, description))
