"""Opens a graph in Prometheus's page, and prints as JSON its legend and the width of what it drew.

usage: prometheus_graph.py ADDRESS [SCREENSHOT]
"""

import json
import sys

from local_page import local_page

# The axes and the grid are grey, so a coloured pixel belongs to a series.
COLOURED_COLUMNS = """() => {
    const canvas = document.querySelector(".uplot canvas");
    if (!canvas) return 0;
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const columns = new Set();
    for (let at = 0; at < data.length; at += 4) {
        const colour = data.subarray(at, at + 3);
        if (Math.max(...colour) - Math.min(...colour) > 60) columns.add((at / 4) % canvas.width);
    }
    return columns.size;
}"""


def main(address: str, screenshot: str | None = None) -> None:
    with local_page(address) as page:
        columns = page.wait_for_function(COLOURED_COLUMNS, polling=500).json_value()
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
        legend = page.locator(".u-legend .u-label").all_inner_texts()
        print(json.dumps({"legend": legend, "columns": columns}))


if __name__ == "__main__":
    main(*sys.argv[1:])
