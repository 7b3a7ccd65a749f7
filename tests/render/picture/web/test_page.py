"""The web page, driven in headless Chromium. Every test also checks for console errors and network requests."""

import base64
import json
import math
import re
import shutil
from itertools import combinations

import pytest

import ffcli
from ffcli import GraphBuilder
from ffcli.analysis.summary import summarize
from ffcli.builder.assembler import keeping_going
from ffcli.render.picture.export import to_html, to_svg
from ffcli.render.picture.palette import FAMILIES
from ffcli.sp import Dag
from ffcli.units import spell_bytes, spell_count, spell_seconds
from tests.render.picture.samples import AWKWARD_NAMES, awkward, groups, megatron, stack, texts, tiles
from tests.test_units import SPELLINGS

playwright = pytest.importorskip("playwright.sync_api", reason="the page is tested with playwright")
expect = playwright.expect
pytestmark = pytest.mark.slow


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
    page.on(
        "request",
        lambda request: not request.url.startswith((file.as_uri(), "blob:", "data:")) and faults.append(request.url),
    )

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


def test_search_steps_through_all_its_matches_however_many(show, llama):
    page = show(to_html(llama))
    find(page, "linear")
    expect(page.locator("#tally")).to_have_text("1 of 225")
    page.keyboard.press("n")
    expect(page.locator("#details h2")).to_have_text("layers.0.self_attn.k_proj")
    page.click("#previous-match")
    page.click("#previous-match")
    expect(page.locator("#tally")).to_have_text("225 of 225")
    expect(page.locator("#details h2")).to_have_text("lm_head")
    page.focus("#search")
    while (more := page.locator("#matches .more button")).count():
        more.dispatch_event("click")
    expect(page.locator("#matches li")).to_have_count(225)


def forked():
    b = GraphBuilder()
    left, right = b.split(b.input([4, 8], name="x"), [4, 4], axis=1, name="halves")
    return b.build(b.add(b.relu(left, name="one"), b.tanh(left, name="two"), name="sum"), b.exp(right, name="three"))


@pytest.mark.parametrize(
    ("graph", "query", "heading"),
    [
        (lambda: ffcli.load("llama"), "model.layers.3.mlp.down_proj.weight", "layers.3.mlp.down_proj.weight"),
        (lambda: ffcli.load("gpt2"), "transformer.h.2.attn.c_attn", "h.2.attn.q_proj.weight"),
        (lambda: ffcli.load("llama"), "layers/7/self_attn", "self_attn"),
        (megatron, "all-reduce", "y"),
        (forked, forked().nodes[1].outputs[1].name, forked().nodes[1].outputs[1].name),
    ],
)
def test_search_finds_transformers_names_scopes_collectives_and_tensors(show, graph, query, heading):
    page = show(to_html(graph()))
    find(page, query)
    expect(page.locator("#details h2")).to_have_text(heading)


def lit(page):
    return sorted(page.locator(".node.lit text.name").all_text_contents()), page.locator(".edge.lit").count()


def test_a_node_lights_all_its_readers_and_an_output_or_an_edge_only_its_own(show):
    graph = forked()
    left, right = (tensor.name for tensor in graph.nodes[1].outputs)
    page = show(to_html(graph))
    tile(page, "halves").click()
    assert lit(page) == (["one", "three", "two"], 3)
    page.locator("#details").get_by_role("button", name=right).click()
    assert lit(page) == (["halves", "three"], 1)
    page.evaluate(
        """() => view.links.find((link) => link.target.name === "two").element
                 .dispatchEvent(new MouseEvent("click", { bubbles: true }))"""
    )
    expect(page.locator("#details h2")).to_have_text(left)
    assert lit(page) == (["halves", "one", "two"], 2)


def test_stepping_through_a_repeat_keeps_the_selection_and_names_the_copy(show, llama):
    page = show(to_html(llama))
    find(page, "layers.16.mlp.up_proj")
    page.keyboard.press("]")
    expect(page.locator("#details h2")).to_have_text("layers.17.mlp.up_proj")
    expect(page.locator(".frame.repeat .remark")).to_have_text("showing layers.17")


def test_keys_work_at_once_and_a_new_selection_is_in_sight(show, llama):
    page = show(to_html(llama))
    page.keyboard.press("]")
    expect(page.locator(".frame.repeat .remark")).to_have_text("showing layers.1")
    page.locator("#legend").scroll_into_view_if_needed()
    page.locator("#panel").evaluate("panel => panel.scrollTop = 10000")
    tile(page, "embed_tokens").click()
    expect(page.locator("#details h2")).to_be_in_viewport()


def state(page):
    names = page.locator("#scene text.name, #scene text.remark").all_text_contents()
    return names, page.locator("#details h2").text_content(), page.input_value("#colour"), page.input_value("#nesting")


def test_a_link_a_reload_and_back_all_lead_to_the_same_view(show, llama):
    page = show(to_html(llama))
    steps = [
        lambda: find(page, "layers.9.self_attn.k_proj"),
        lambda: page.select_option("#colour", "parameters"),
        lambda: page.get_by_role("button", name="self_attn", expanded=True).locator(".handle").click(),
        lambda: page.select_option("#nesting", "sp"),
    ]
    # Playwright learns `page.url` from an event, which may come after the step has returned.
    seen = [(page.evaluate("location.href"), state(page))]
    for step in steps:
        step()
        seen.append((page.evaluate("location.href"), state(page)))
    assert len({url for url, _ in seen}) == len(seen)
    page.reload()
    for _, before in reversed(seen[1:]):
        assert state(page) == before
        page.go_back()
    assert state(page) == seen[0][1]
    page.goto("about:blank")
    page.goto(seen[3][0])
    assert state(page) == seen[3][1]


def test_reset_restores_the_opening_view_which_is_readable_and_a_wrong_address_gives_it_too(show, llama):
    page = show(to_html(llama))
    opening = state(page), page.evaluate("camera.getTransform()")
    assert opening[1]["scale"] >= 0.8
    find(page, "lm_head")
    page.click("#collapse")
    page.click("#reset")
    assert (state(page), page.evaluate("camera.getTransform()")) == opening
    page.goto(page.url.partition("#")[0] + "#open=x.99999&copy=1-99.length-0&node=%00&box=-1&colour=constructor")
    assert state(page) == opening[0]


def test_the_view_is_saved_as_svg_and_as_png(show):
    page = show(to_html(awkward()))
    saved = {}
    for kind in ("svg", "png"):
        with page.expect_download() as download:
            page.click(f"#save-{kind}")
        saved[kind] = download.value.path().read_bytes()
    assert set(AWKWARD_NAMES) <= set(texts(saved["svg"]))
    assert b"rgb(119, 170, 221)" in saved["svg"]
    assert saved["png"].startswith(b"\x89PNG")
    assert int.from_bytes(saved["png"][16:20]) == pytest.approx(2 * page.evaluate("view.size.width"), abs=2)


def test_the_series_parallel_structure_is_a_view_beside_the_scopes(show):
    page = show(to_html(Dag("pqrs", ["pr", "ps", "qs"])))
    page.select_option("#nesting", "sp")
    expect(page.locator(".frame.parallel")).to_have_count(2)
    expect(page.locator(".marked")).to_have_count(4)
    assert page.locator(".added").count() > 0
    expect(page.locator("#details")).to_contain_text("series-parallel structure: synchronize")


def test_a_tile_has_one_copys_figure_and_the_whole_has_the_summarys(show):
    graph = ffcli.load("llama", dims={"batch": 1, "seq": 256})
    total = summarize(graph).total
    page = show(to_html(graph, color_by="parameters"))
    expect(tile(page, "up_proj")).to_contain_text(f"{spell_count(4096 * 14336)} parameters x 32")
    expect(page.get_by_role("button", name="mlp", expanded=True)).to_contain_text("176M parameters x 32")
    expect(page.locator("#details")).to_contain_text(f"parameters{spell_count(total.parameters.value)}")
    expect(page.locator("#details")).to_contain_text(f"MACs{spell_count(total.macs.value)}")
    assert page.evaluate("totalOf(data.measures.parameters, nesting.root)") == total.parameters.value


def test_a_node_whose_shapes_do_not_fit_is_marked_even_in_a_closed_box(show):
    with keeping_going():
        b = GraphBuilder()
        with b.scope("block"):
            graph = b.build(b.relu(b.add(b.input([3]), b.input([4]), name="bad")))
    assert any(line.startswith("error: ") for line in tiles(to_svg(graph))["bad"])
    assert "error: " in to_svg(graph, depth=0)
    expect(show(to_html(graph, depth=0)).locator(".marked")).to_contain_text("has an error")


def test_the_keyboard_alone_opens_selects_turns_and_closes(show):
    page = show(to_html(stack({}, {}, {}, scoped=True), depth=0))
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


@pytest.mark.parametrize(("layers", "pipeline"), [(4, 1), (8, 2), (12, 12)])
def test_a_plans_page_has_the_plans_figures(show, cli, tmp_path, layers, pipeline):
    path = tmp_path / "plan.json"
    sizes = ("--set", f"num_hidden_layers={layers}", "--dim", "batch=24", "--dim", "seq=512")
    pins = ("--pin", f"pipeline={pipeline}", "--pin", "tensor=2", "--pin", "interleave=1")
    assert cli("parallelize", "llama", *sizes, *pins, "--machine", f"h100:{2 * pipeline}", "-o", path).code == 0
    plan = json.loads(path.read_text())["plan"]
    page = show(to_html(ffcli.load(path), color_by="time"))
    for part, spell in (("time", spell_seconds), ("memory", spell_bytes)):
        for name, value in plan[part].items():
            if value:
                expect(page.locator("#plan")).to_contain_text(name.replace("_", " ") + spell(value))
    expect(page.locator("#causes")).to_contain_text(f"the step, {spell_seconds(plan['step_seconds'])}")
    expect(page.locator("#memory")).to_contain_text(f"peak {spell_bytes(plan['peak_bytes'])}")
    per_stage = """(metric) => {
      const stages = nesting.boxes.filter((box) => box.kind === "stage");
      return (stages.length ? stages : [nesting.root]).map((box) => totalOf(data.measures[metric], box));
    }"""
    kernels = sum(plan["time"][part] for part in ("forward", "backward", "recomputation"))
    assert pytest.approx(kernels) in page.evaluate(per_stage, "time")
    assert 0.6 * plan["peak_bytes"] < max(page.evaluate(per_stage, "memory")) <= plan["peak_bytes"]
    if pipeline > 1:
        expect(page.locator("#scene")).to_contain_text("devices 0\N{EN DASH}1")
    find(page, "layers.1.mlp.up_proj")
    expect(page.locator("#details")).to_contain_text("bfloat16")
    find(page, "over tensor")
    expect(page.locator(".selected")).to_contain_text(re.compile(r"over tensor \([\d.]+ [KMG]iB\)"))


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
