"""What Kiln compiled, as its dump shows it."""

import re
from pathlib import Path

from .compare import check


def steps(folder):
    """(kernel, tactic) for each step of the last plan, which is the specialised one if there is any."""
    listings = [path for path in Path(folder).glob("*_steps.txt") if "recipes" not in path.name]
    text = max(listings, key=lambda path: ("specialized" in path.name, path.stat().st_mtime_ns)).read_text()
    return re.findall(r"^([\w ]*): (.*?)  #", text, re.MULTILINE)


def kernels(folder):
    return [kernel for kernel, _ in steps(folder)]


def check_plan(folder, model, *feed_sets, tactic="", specialize=True, **options):
    """Like `check`, on the cost model's first choice among the tactics that have the words of `tactic`."""
    mode = "eager" if specialize else "none"
    check(
        model,
        *feed_sets,
        kiln_dump_dir=str(folder),
        kiln_specialize=mode,
        kiln_tuning=0,
        kiln_tactic_filter=tactic,
        **options,
    )
    used = [set(name.split()) for _, name in steps(folder)]
    assert not tactic or any(set(tactic.split()) <= words for words in used), f"no step has {tactic}: {used}"
