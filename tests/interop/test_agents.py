"""An agent library and two coding agents, each in a network namespace with the server and no way out."""

import json
import os
import shutil

import pytest

from tests.interop.test_clients import BIN, HERE, run
from tests.support import scripted
from tests.support.cluster import has_namespaces
from tests.support.server import launch_command

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="making network namespaces needs root and iproute2")

ANSWER = "".join(scripted.ANSWER)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = scripted.save(tmp_path_factory.mktemp("scripted"))
    options = ("--served-model-name", "m", "--api-key", "key", "--reasoning-parser", "auto")
    isolated = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--")
    with launch_command("serve", folder, *options, wrapper=isolated) as launched:
        yield launched.wait()


@pytest.fixture
def beside(server, tmp_path):
    """Runs a command in the server's namespace, with an empty home and nothing of this environment but its PATH."""

    def run_beside(*command, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        inside = ("nsenter", f"--net=/proc/{server.process.pid}/ns/net")
        return run(*inside, *command, env=environment, cwd=tmp_path, input="", timeout=300)

    return run_beside


def test_the_agents_sdk_runs_a_tool_loop_on_both_routes(server, beside):
    found = json.loads(beside(BIN / "python", HERE / "use_agents.py", f"{server.url}/v1"))
    assert found == {"answers": [ANSWER] * 4, "asked": ["K\u00f6ln"] * 4}


@needs("codex")
def test_codex_gets_an_answer(server, beside):
    provider = f'{{name="quantmesh",base_url="{server.url}/v1",env_key="KEY",wire_api="responses"}}'
    settings = ['model_provider="quantmesh"', f"model_providers.quantmesh={provider}", 'web_search="disabled"']
    settings += ["analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"]
    flags = [word for setting in settings for word in ("-c", setting)]
    assert ANSWER in beside("codex", "exec", "--skip-git-repo-check", "--model", "m", *flags, "Hello", KEY="key")


@needs("claude")
def test_claude_code_gets_answers_and_its_second_turn_is_cached(server, beside):
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "key", "ANTHROPIC_MODEL": "m"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    first = json.loads(beside("claude", "--print", "--output-format", "json", "Hello", **variables))
    second = json.loads(beside("claude", "--print", "--output-format", "json", "--continue", "Again", **variables))
    assert first["result"] == second["result"] == ANSWER
    assert second["usage"]["cache_read_input_tokens"] > 0.9 * first["usage"]["input_tokens"]
