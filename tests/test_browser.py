"""The site in a real browser. `make test-slow` builds it first."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from site_pages import ROOT

SITE = ROOT / "_docs"
DESKTOP, PHONE = {"width": 1400, "height": 900}, {"width": 360, "height": 740}
# Whether the element is what a click on its middle would hit.
ON_TOP = """element => {
    const box = element.getClientRects()[0];
    return element.contains(document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2));
}"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    assert SITE.is_dir(), "run `make docs` first"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(address, chromium):
    """A tab on which no script may fail, and nothing may be fetched from outside the site."""
    context = chromium.new_context(base_url=address, viewport=DESKTOP, permissions=["clipboard-read"])
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.route(lambda url: not url.startswith(address), lambda route: (faults.append(route.request.url), route.abort()))
    yield page
    context.close()
    assert not faults


def wait_for_target(page):
    """Wait until the target of the address is in the window, below the navbar."""
    page.wait_for_function("""() => {
        const top = document.querySelector(":target")?.getBoundingClientRect().top;
        return top >= document.querySelector("#quarto-header").getBoundingClientRect().bottom && top < innerHeight;
    }""")


def test_each_tab_has_its_own_sidebar(page):
    page.goto("index.html")
    expected = dict(Guides="Glossary", Formats="NVFP4", API="float_lab.gpu", Benchmarks="Benchmarks", Internals="Core")
    assert page.locator(".navbar-nav .menu-text").all_inner_texts() == [*expected]
    for tab, entry in expected.items():
        page.locator(".navbar-nav").get_by_text(tab).click()
        page.locator("#quarto-sidebar").get_by_role("link", name=entry, exact=True).wait_for()


@pytest.mark.parametrize("package", ["float_lab", "float_lab.gpu", "float_lab.models"])
@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_source_links_of_the_api_can_be_clicked(page, package, size):
    page.set_viewport_size(size)
    page.goto(f"reference/{package}.html")
    links = page.locator("a.source-link").all()
    assert len(links) > 5
    for link in links:
        link.evaluate("link => { location.hash = link.closest('section').id; }")
        assert link.evaluate(ON_TOP), page.url
    for link in links[0], links[len(links) // 2], links[-1]:
        page.goto(f"reference/{package}.html")
        name = link.evaluate("link => link.closest('section').id").rpartition(".")[2]
        link.click()
        page.wait_for_url(f"**/*#def-*.{name}")
        wait_for_target(page)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_anchors_land_below_the_navbar(page, size):
    page.set_viewport_size(size)
    for target in "reference/float_lab.html#fl.quantize", "guides/glossary.html#in-reports", "index.html#main-limits":
        page.goto(target)
        wait_for_target(page)
        assert page.locator(":target > :is(h2, h3)").evaluate(ON_TOP)


def search(page, query):
    """The results for a query, as typed on the home page."""
    page.goto("index.html")
    page.locator("#quarto-search button").click()
    page.locator("input.aa-Input").fill(query)
    page.locator("a.search-result-link").first.wait_for()
    return page.locator("a.search-result-link")


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("gpu.linear", "reference/float_lab.gpu.html#gpu.linear"),
        ("linear", "reference/float_lab.gpu.html#gpu.linear"),
        ("quantize", "reference/float_lab.html#fl.quantize"),
        ("gpu.quantize", "reference/float_lab.gpu.html#gpu.quantize"),
        ("fl.round_to()", "reference/float_lab.html#fl.round_to"),
        ("kvcache", "reference/float_lab.gpu.html#gpu.KVCache"),
        ("nvfp4 range", "schemes/03_nvfp4.html#range"),
    ],
)
def test_search_leads_to_the_right_entry_first(page, address, query, first):
    search(page, query).first.click()
    page.wait_for_url(lambda url: url.split("?")[0].split("#")[0] == address + first.split("#")[0])
    assert page.evaluate("location.hash") == "#" + first.split("#")[1]
    wait_for_target(page)


@pytest.mark.parametrize(("query", "wanted"), [("packed matmul", "benchmarks/"), ("SNR flushed", "guides/glossary")])
def test_search_takes_words_in_any_order_and_puts_the_source_last(page, query, wanted):
    found = search(page, query).evaluate_all("links => links.map(link => link.href)")
    assert any(wanted in link for link in found[:5]) and "internals/" not in found[0], found


@pytest.mark.parametrize("query", ["qqqq", "(", "<b>qqqq</b>"])
def test_search_can_find_nothing(page, query):
    results = search(page, "bf16")
    page.locator("input.aa-Input").fill(query)
    page.locator(".quarto-search-no-results").wait_for()
    assert results.count() == 0


def test_the_copy_button_gives_code_that_pastes(page):
    page.goto("guides/10_decoder.html")
    page.locator(".code-copy-outer-scaffold", has_text="class Layer").get_by_role("button").click()
    assert "\n    \n    def __call__" in page.evaluate("navigator.clipboard.readText()")


def test_no_page_scrolls_sideways_on_a_phone_or_lacks_a_picture(page):
    page.set_viewport_size(PHONE)
    names, faulty = [path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html")], []
    assert len(names) > 50
    for name in names:
        page.goto(name)
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        if page.evaluate("document.documentElement.scrollWidth") > PHONE["width"]:
            faulty.append(f"{name} is too wide")
        if not page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)"):
            faulty.append(f"{name} lacks a picture or its text")
    assert not faulty
