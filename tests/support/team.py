"""What the tests of a team's mesh share."""

KEYS = {"ann": "sk-ann", "nightly": "sk-nightly"}
SYSTEM = "You are <terse>."
DEFAULTS = {
    "override_generation_config": {
        "temperature": 0.5,
        "top_k": 3,
        "max_new_tokens": 7,
        "seed": 3,
        "presence_penalty": 2,
    },
    "default_system_prompt": SYSTEM,
}


def bearing(label):
    return {"authorization": f"Bearer {KEYS.get(label, label)}"}


def post(mesh, path, label="ann", headers=(), **body):
    """Gives the reply to a request that must succeed."""
    response = mesh.post(path, json=body, headers=bearing(label) | dict(headers))
    assert response.status_code == 200, response.text
    return response.json()
