"""Tables as JSON."""

import json
from collections.abc import Sequence

from search_spaces.formats import to_data
from search_spaces.table import Table

FORMAT = 1


def tables_json(tables: Sequence[Table]) -> str:
    return json.dumps({"format": FORMAT, "tables": [to_data(table) for table in tables]}, indent=1) + "\n"
