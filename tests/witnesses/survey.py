"""Rewrites witnessed.toml, giving each form to its first witness: `python -m tests.witnesses.survey`.

With names as arguments it examines only those witnesses, and keeps the rest of the table.
"""

import sys

from tests.witnesses.alterations import Examination
from tests.witnesses.catalogue import WITNESSES
from tests.witnesses.coverage import TABLE, witnessed


def main(names):
    table = {form: name for form, name in witnessed().items() if name in WITNESSES and name not in names}
    objections = {}
    for name in names:
        examination = Examination(WITNESSES[name]())
        if not examination.is_right:
            sys.exit(f"{name} gives a wrong answer")
        for form in sorted(examination.forms - table.keys()):
            if objection := examination.objection(form):
                objections[form] = f"in {name}, {objection}"
            else:
                table[form] = name

    lines = ["# The forms that each witness vouches for. Written by survey.py, and checked by test_witnesses.py."]
    for name in WITNESSES:
        if forms := sorted(form for form in table if table[form] == name):
            lines += [f"{name} = [", *(f'    "{form}",' for form in forms), "]"]
    TABLE.write_text("\n".join(lines) + "\n")
    for form in sorted(objections.keys() - table.keys()):
        print(f"{form} has no witness: {objections[form]}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WITNESSES))
