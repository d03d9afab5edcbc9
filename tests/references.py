"""Numbers from other systems. Each case in `reference/` names its source."""

import json


def reference_cases(folder, file, *kinds):
    content = json.loads((folder / f"{file}.json").read_text())
    return [case for kind in kinds for case in content[kind]]
