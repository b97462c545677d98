"""Opens a trace, or a search's first, in Jaeger's page, and prints its spans' names as JSON.

usage: jaeger_spans.py ADDRESS [SCREENSHOT]
"""

import json
import sys

from local_page import local_page


def main(address: str, screenshot: str | None = None) -> None:
    with local_page(address) as page:
        if "/trace/" not in address:
            page.locator("a.ResultItemTitle--item").first.click()
        names = page.locator(".span-name .endpoint-name")
        names.first.wait_for()
        if screenshot:
            page.screenshot(path=screenshot)
        print(json.dumps(names.all_inner_texts()))


if __name__ == "__main__":
    main(*sys.argv[1:])
