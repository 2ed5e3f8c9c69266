"""`export`: read, convert, prove, write."""

from pathlib import Path
from typing import Any

from .convert import convert
from .options import AnyPath, Options
from .read import read
from .report import Report
from .write import check_targets, write


def export(source: AnyPath, out: AnyPath, **options: Any) -> Report:
    """Write the model folder `out` from a checkpoint file or folder.

    The keywords are the fields of `Options`. A refusal raises ValueError and writes nothing. Nothing is printed.
    """
    for name in options.keys() - Options.__dataclass_fields__.keys():
        raise TypeError(f"export has no option {name!r}; it has {', '.join(Options.__dataclass_fields__)}")
    chosen = Options(**options)
    checkpoint = read(Path(source), chosen.trust_checkpoint)
    check_targets(Path(out), checkpoint.files, chosen)
    return write(convert(checkpoint, chosen), Path(out), checkpoint.files, chosen)
