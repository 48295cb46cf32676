"""Usage: qualify-page.py PAGE TEXT...

Fails unless the page has only the elements that weft writes, fetches nothing, and shows each TEXT.
"""

import sys
from html.parser import HTMLParser
from pathlib import Path

ELEMENTS = """html head meta title style body h1 h2 p div span b i dl dt dd ul li details summary
table tbody tr th td svg rect path text circle polyline""".split()


class Page(HTMLParser):
    shown = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag not in ELEMENTS or any(name in ("src", "href") for name, _ in attrs):
            sys.exit(f"the page has {self.get_starttag_text()}")

    def handle_data(self, data: str) -> None:
        self.shown += data


page = Page()
page.feed(Path(sys.argv[1]).read_text())
for text in sys.argv[2:]:
    if text not in page.shown:
        sys.exit(f"the page does not show {text!r}")
