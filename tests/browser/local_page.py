"""A Chromium page that can reach one address on loopback, and nothing else."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urljoin

from playwright.sync_api import Page, sync_playwright


@contextmanager
def local_page(address: str) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            # A page would otherwise look for fonts, and Perfetto's for a trace processor.
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = browser.new_page(service_workers="block")
        page.set_default_timeout(120_000)
        allowed = (urljoin(address, "/"), "blob:")
        page.route(lambda url: not url.startswith(allowed), lambda request: request.abort())
        page.goto(address)
        yield page
