"""The values of each matrix key that is a choice. The worker reads some of them too."""

from typing import Literal

Split = Literal["module", "test"]
Isolate = Literal["none", "module", "test"]
LeakPolicy = Literal["report", "fail", "ignore"]
Fixtures = Literal["shared", "per-thread"]
AfterFailure = Literal["restart", "continue"]
Sanitizer = Literal[
    "none", "thread", "address", "undefined", "memcheck", "racecheck", "initcheck", "synccheck"
]
Collect = Literal["auto", "lazy", "all"]
SessionHooks = Literal["auto", "xdist"]
Gil = Literal["require-off", "force-off", "allow"]
MissingGpu = Literal["fail", "skip"]
Package = Literal["editable", "wheel", "none"]
Resolution = Literal["highest", "lowest", "lowest-direct"]
Prerelease = Literal["disallow", "allow", "if-necessary", "explicit", "if-necessary-or-explicit"]
