"""Fails when a release of nox moves a name that orchestrator/sessions/nox_internals.py uses."""

import json

import pytest

NOXFILE = """
    import json, nox
    from orchestrator.sessions import nox_internals

    seen = []
    nox_internals.after_noxfile(lambda sessions: seen.append(sorted(sessions)))

    @nox.session(python=False, tags=["all"])
    def first(session): pass

    early = sorted(nox_internals.registered_sessions())

    @nox.session(python=False, tags=["all"], allow_parallel=True)
    def probe(session):
        found = nox_internals.invocation_of(session)._asdict()
        found.update(early=early, late=seen[-1])
        open("found.json", "w").write(json.dumps(found, default=sorted))

    @nox.session(python=False, tags=["all"])
    def last(session): pass

    @nox.session(python=False, requires=["probe"])
    def needy(session): pass
"""
EVERY_SESSION = ["first", "last", "needy", "probe"]
PLAIN = {
    "chosen": ["first", "last", "probe"],
    "named": [],
    "required": [],
    "changes_python": False,
    "install_only": False,
    "forbids_downloads": False,
    "is_parallel": False,
    "early": ["first"],
    "late": EVERY_SESSION,
}


@pytest.mark.parametrize(
    ("args", "differences"),
    [
        ("-s last -t all", {}),
        ("-s needy", {"chosen": ["needy", "probe"], "named": ["needy"], "required": ["probe"]}),
        (
            "-s probe --install-only --download-python never --extra-python 3.12",
            {"chosen": ["probe"], "named": ["probe"], "install_only": True}
            | {"forbids_downloads": True, "changes_python": True},
        ),
        ("-j2 -s first probe", {"chosen": ["probe"], "named": ["probe"], "is_parallel": True}),
    ],
)
def test_nox_still_has_the_names_that_we_use(project, args, differences):
    project.write("noxfile.py", NOXFILE)
    result = project.nox(*args.split())
    advice = "nox has changed inside; adapt orchestrator/sessions/nox_internals.py"
    assert result.code == 0, f"{advice}\n{result.stderr}"
    assert json.loads((project.root / "found.json").read_text()) == PLAIN | differences, advice
