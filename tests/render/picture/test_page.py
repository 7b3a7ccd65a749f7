"""The web page, driven in headless Chromium. Every test also checks for console errors and network requests."""

import base64
import json
import math
import shutil
from itertools import combinations

import pytest

import ffcli
from ffcli.render.picture.export import to_html, to_svg
from ffcli.render.picture.palette import FAMILIES
from ffcli.sp import Dag
from tests.render.picture.samples import AWKWARD_NAMES, awkward, groups, megatron, stack, tiles
from tests.test_units import SPELLINGS

playwright = pytest.importorskip("playwright.sync_api", reason="the page is tested with playwright")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def llama():
    return ffcli.load("llama")


@pytest.fixture
def show(browser, tmp_path):
    page, file, faults = browser.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url != file.as_uri() and faults.append(request.url))

    def load(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield load
    page.close()
    assert faults == []


def tile(page, name):
    return page.locator(".node").filter(has=page.locator("text.name", has_text=name))


def find(page, query):
    page.keyboard.press("/")
    page.keyboard.insert_text(query)
    page.keyboard.press("Enter")


def test_the_page_starts_with_the_tiles_of_the_svg(show, llama):
    page = show(to_html(llama))
    assert sorted(page.locator(".node text.name").all_text_contents()) == sorted(tiles(to_svg(llama)))
    expect(page.locator(".badge")).to_have_text("x 32")


def test_the_page_has_the_edges_of_the_svg(show):
    graph = ffcli.load("inception_v3")
    assert show(to_html(graph, depth=0)).locator(".edge").count() == len(groups(to_svg(graph, depth=0), "edge"))


def test_a_click_opens_a_box_and_one_on_its_name_closes_it(show, llama):
    page = show(to_html(llama, depth=1))
    page.get_by_role("button", name="mlp, 3 linear", expanded=False).click()
    expect(tile(page, "up_proj")).to_be_visible()
    page.get_by_role("button", name="mlp, 3 linear", expanded=True).locator(".handle").click()
    expect(tile(page, "up_proj")).to_have_count(0)


def test_a_click_shows_attributes_shapes_mapping_and_cost(show):
    page = show(to_html(megatron()))
    tile(page, "down").click()
    for fact in ("out_features16", "4 partial sums over tensor", "tensor 4-way: axis 1, axis 1 → sum", "MACs4,096"):
        expect(page.locator("#details")).to_contain_text(fact)


def test_search_opens_the_member_of_a_repeat_that_has_the_node(show, llama):
    page = show(to_html(llama, depth=0))
    find(page, "LAYERS.17.mlp.up_proj")
    expect(page.locator("#details h2")).to_have_text("layers.17.mlp.up_proj")
    expect(page.locator(".selected")).to_be_in_viewport()
    expect(page.locator(".selected text.name")).to_have_text("up_proj")


@pytest.mark.parametrize(("focus", "heading"), [("layers.5.mlp", "mlp"), ("layers.5.mlp.act", "layers.5.mlp.act")])
def test_the_page_can_start_at_a_scope_or_a_node(show, llama, focus, heading):
    page = show(to_html(llama, focus=focus))
    expect(page.locator("#details h2")).to_have_text(heading)
    expect(page.locator(".selected")).to_be_in_viewport()


def test_search_finds_operators_and_says_when_nothing_matches(show, llama):
    page = show(to_html(llama))
    page.fill("#search", "silu")
    expect(page.locator("#tally")).to_have_text("32 matches")
    page.fill("#search", "no such thing")
    expect(page.locator("#tally")).to_have_text("0 matches")


def test_the_keyboard_alone_opens_selects_turns_and_closes(show):
    page = show(to_html(stack({}, {}, {}, scoped=True), depth=0))
    page.locator("#canvas").focus()
    for key in ("Tab", "Tab", "Enter", "]", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#details h2")).to_have_text("layers.1.layer_norm")
    page.keyboard.press("Escape")
    expect(page.locator(".node")).to_have_count(3)


def test_keys_wheel_and_dragging_move_the_drawing(show, llama):
    page = show(to_html(llama))

    def drag():
        page.mouse.down()
        page.mouse.move(100, 400, steps=3)
        page.mouse.up()

    page.locator("#canvas").focus()
    page.mouse.move(50, 300)
    keys = [lambda key=key: page.keyboard.press(key) for key in ("ArrowDown", "+", "0")]
    for move in (*keys, lambda: page.mouse.wheel(0, -200), drag):
        before = page.locator("#scene").get_attribute("transform")
        move()
        expect(page.locator("#scene")).not_to_have_attribute("transform", before)


def test_the_theme_follows_the_system_until_it_is_switched(show):
    page = show(to_html(megatron()))
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_names_stay_text_in_the_drawing_the_panel_and_the_search(show):
    page = show(to_html(awkward()))
    assert page.title() == "</title><i>"
    assert set(AWKWARD_NAMES) <= set(page.locator(".node text.name").all_text_contents())
    for name in AWKWARD_NAMES:
        find(page, name)
        assert page.locator("#details h2").text_content() == name


def test_a_plan_shows_its_breakdown_and_can_be_shaded_by_time(show, cli, tmp_path):
    path = tmp_path / "plan.json"
    sizes = ("--set", "num_hidden_layers=2", "--dim", "batch=8", "--dim", "seq=128")
    assert cli("parallelize", "llama", *sizes, "--machine", "h100:2", "-o", path).code == 0
    page = show(to_html(ffcli.load(path)))
    plan = json.loads(path.read_text())["plan"]
    expect(page.locator("#plan .bar")).to_have_count(len(plan["time"]) + len(plan["memory"]))
    page.select_option("#colour", "time")
    expect(page.locator("#legend")).to_contain_text("device time")


@pytest.mark.parametrize("dag", [Dag([]), Dag("ab", ["ab"])])
def test_a_plain_dag_shows_even_if_empty(show, dag):
    assert show(to_html(dag)).locator(".node text.name").all_text_contents() == list(dag.nodes)


_PIXELS = """async (png) => {
  const image = await createImageBitmap(new Blob([Uint8Array.from(atob(png), (c) => c.charCodeAt(0))]));
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return [...context.getImageData(0, 0, image.width, 1).data];
}"""


@pytest.mark.parametrize("vision", ["none", "protanopia", "deuteranopia", "tritanopia"])
def test_families_stay_apart_under_chromiums_emulation_of_colour_blindness(show, vision):
    fills = list(dict.fromkeys(swatch.fill for swatch in FAMILIES.values()))
    patches = "".join(f'<div style="width: 1px; height: 1px; background: {fill}"></div>' for fill in fills)
    page = show(f'<body style="margin: 0; display: flex">{patches}')
    page.context.new_cdp_session(page).send("Emulation.setEmulatedVisionDeficiency", {"type": vision})
    picture = page.screenshot(clip={"x": 0, "y": 0, "width": len(fills), "height": 1})
    channels = page.evaluate(_PIXELS, base64.b64encode(picture).decode())
    seen = {fill: channels[4 * i : 4 * i + 3] for i, fill in enumerate(fills)}
    assert (vision == "none") == (
        seen[FAMILIES["attention"].fill] == list(bytes.fromhex(FAMILIES["attention"].fill[1:]))
    )
    assert [(a, b) for a, b in combinations(fills, 2) if math.dist(seen[a], seen[b]) < 30] == []


def test_the_page_spells_amounts_as_the_tables_do(show):
    page = show(to_html(Dag("a")))
    spelt = [page.evaluate("([value, unit]) => quantity(value, unit)", [value, unit]) for unit, value, _ in SPELLINGS]
    assert spelt == [text for *_, text in SPELLINGS]
