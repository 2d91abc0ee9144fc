"""The routes behind the chat page. `tests/interop/page` runs the page itself in a browser."""

from tests.support.weather import ANSWER, MODEL


def test_the_mesh_view_gets_replicas_and_weights(mesh, served_scripted):
    data = mesh.get("/page/mesh").json()
    [route] = [route for route in data["models"] if route["name"] == MODEL]
    [model] = [model for model in data["controller"]["models"] if model["name"] == MODEL]
    assert len(route["replicas"]) == 1
    assert (model["replicas"][0]["state"], model["restarts"]) == ("ready", 0)
    assert int(model["weights"]["bytes"]) > 10**6
    formats = {layer["name"]: set(layer["formats"].values()) for layer in model["weights"]["layers"]}
    assert formats == {"": {"F32"}, "0": {"F32"}}


def test_markdown_is_rendered_without_images_or_scripts(mesh):
    html = mesh.post("/page/markdown", content=f"{ANSWER} [a](javascript:alert(1))").json()["html"]
    assert "<strong>sunny</strong>" in html
    assert "<img" not in html
    assert 'href="javascript' not in html
