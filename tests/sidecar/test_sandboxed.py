"""dsh's own plugins, unmodified, and the services that a grant binds: all through the real sandbox."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dshgate.gateway.runtime.messages import Caller
from tests.support.site import REPOSITORY

NPM = REPOSITORY / "tests/npm"
CALLER = Caller("test")


def first_party(name):
    return str(NPM / f"firstparty/node_modules/@deepseek-ai/dsh-{name}")


def entry(name, **keys):
    return {"source": first_party(name), "tools": {"*": "allow"}} | keys


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("text/html", "<h1>Hi</h1>")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request["model"]))
        choices = [{"delta": {"content": "Hello"}}, {"delta": {}, "finish_reason": "stop"}]
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        self.reply("text/event-stream", "".join(f"data: {event}\n\n" for event in events))

    def reply(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def backend():
    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


async def test_first_party_tools_give_their_results(site, backend):
    file, url = site.workspace / "a.txt", f"http://{backend.address}/"
    file.write_text("alpha\nbeta\n")
    reading = {"files": {"read": ["./workspace"]}}
    site.package("demo", {"package.json": '{"name": "demo"}', "SKILL.md": "# Demo\nDo it."})
    site.deploy(
        {
            "todo": entry("tool-todo"),
            "fs": entry("tool-fs", **reading),
            "search": entry("tool-fs-search", exec=["rg"], **reading),
            "bash": entry("tool-bash", exec=["bash"]),
            "editor": entry("tool-str-replace-editor", **reading),
            "web": entry("tool-web", network=[backend.address]),
            "skill": entry("tool-skill") | {"with": ["./plugins/demo"]},
            "ask": entry("tool-ask-user"),
        }
    )
    todos, questions = [{"content": "ship", "status": "pending"}], [{"id": "q", "question": "ok?"}]
    calls = [
        ("todo_write", {"todos": todos}, "Updated todo list: 1 pending, 0 in progress, 0 completed."),
        ("read", {"file_path": "a.txt"}, f"<path>{file}</path>\n<type>file</type>\n<content>\n1: alpha\n"),
        ("grep", {"pattern": "beta"}, "Found 1 match\n\na.txt\nLine 2: beta"),
        ("bash", {"command": "echo hi; exit 3", "description": "t"}, "hi\n[exit code: 3]"),
        ("str_replace_editor", {"command": "view", "path": str(file)}, "     1  alpha\n     2  beta\n"),
        ("web_fetch", {"url": url}, f"Fetched {url} (HTTP 200)\n\n# Hi"),
        ("skill", {"name": "demo"}, '<skill_content name="demo">'),
        ("ask_user_question", {"questions": questions}, "Error: no user-questions provider is registered"),
    ]
    async with site.gateway() as gateway:
        for tool, arguments, expected in calls:
            result = await gateway.call(tool, arguments, CALLER)
            assert expected in result.text, result
            assert result.ok == (tool != "ask_user_question")


async def test_first_party_hooks_work_beside_a_tool(site):
    (site.workspace / "a.txt").write_text("alpha")
    hooks = ["fs-observation-policy", "repeat-tool-reminder", "tool-call-timeout-policy"]
    slow = """ctx.tools.register({ name: 'slow', timeoutMs: 20,
        execute: (_, { signal }) => new Promise(done => signal.addEventListener('abort', done)) })"""
    rules = site.plugin("slow", slow, files={"write": ["./workspace"]}, host=["prompt"])
    site.deploy({"all": rules | {"with": ["builtin:dsh-tool-fs", *map(first_party, hooks)]}})
    edit = {"file_path": "a.txt", "old_string": "alpha", "new_string": "beta"}
    async with site.gateway() as gateway:
        assert not (await gateway.call("edit", edit, CALLER)).ok
        reads = [await gateway.call("read", {"file_path": "a.txt"}, CALLER) for _ in range(3)]
        assert ["repeating" in read.text for read in reads] == [False, False, True]
        assert (await gateway.call("edit", edit, CALLER)).ok
        assert "timed out after 20ms" in (await gateway.call("slow", {}, CALLER)).text
    assert (site.workspace / "a.txt").read_text() == "beta"


async def test_services_reach_nothing_without_a_grant_and_say_what_they_tried(site, backend):
    (site.workspace / "a.txt").write_text("alpha")
    names = ("fs", "bash", "web")
    site.deploy({name: {"source": f"builtin:dsh-tool-{name}", "tools": {"*": "allow"}} for name in names})
    calls = [
        ("read", {"file_path": "a.txt"}, ("read", str(site.workspace / "a.txt"))),
        ("write", {"file_path": "b.txt", "content": "x"}, ("write", str(site.workspace / "b.txt"))),
        ("bash", {"command": "true", "description": "t"}, ("exec", "bash")),
        ("web_fetch", {"url": f"http://{backend.address}/"}, ("host", backend.address)),
    ]
    async with site.gateway() as gateway:
        for tool, arguments, denial in calls:
            result = await gateway.call(tool, arguments, CALLER)
            assert not result.ok
            assert [(each.kind, each.target) for each in result.denials] == [denial]


def test_llm_answers_through_the_real_adapter(site, backend):
    body = """tool('ask', async () => {
        const { createUserMessage } = require('@deepseek-ai/dsh-llm')
        const content = [{ type: 'text', text: 'Hi' }]
        const messages = [createUserMessage({ content, source: { kind: 'user' } })]
        const stream = ctx.get('llm').stream({ ...ctx.get('agentDefaultModel').currentSelection(), messages })
        const chunks = await Array.fromAsync(stream)
        return chunks.map(chunk => chunk.text ?? chunk.reason?.failure?.message).join('')
    })"""
    rows = {
        "llm-deepseek": {"config": {"baseURL": f"http://{backend.address}/v1"}},
        "agent-default-model": {"config": {"model": "local"}},
    }
    rules = site.plugin("asker", body, rows=rows, network=[backend.address])
    site.deploy({"asker": rules})
    assert "DEEPSEEK_API_KEY" in site.call("ask")["text"]
    assert backend.seen == []

    secret = {"from_env": "KEY", "hosts": [backend.address]}
    site.write_policy({"asker": rules | {"secrets": {"DEEPSEEK_API_KEY": secret}}})
    assert site.call("ask", env={"KEY": "sk-true-value"})["text"] == "Hello"
    assert backend.seen == [("/v1/chat/completions", "Bearer sk-true-value", "local")]


def test_a_subagent_runs_inside_the_sandbox_on_the_policys_model(site, backend):
    body = """tool('delegate', async (_, { agent, signal }) => {
        const prompt = [{ type: 'text', text: 'Hi' }]
        const run = await ctx.subagents.start('spawn', { label: 'child', prompt, parent: agent, signal })
        return (await run.result).output.map(block => block.text).join('')
    })"""
    rules = site.plugin(
        "boss",
        body,
        inject=["tools", "subagents"],
        network=[backend.address],
        secrets={"DEEPSEEK_API_KEY": {"from_env": "KEY", "hosts": [backend.address]}},
        rows={
            "llm-deepseek": {"config": {"baseURL": f"http://{backend.address}/v1"}},
            "agent-default-model": {"config": {"model": "local"}},
        },
    )
    site.deploy({"boss": rules})
    assert site.call("delegate", env={"KEY": "sk-true-value"})["text"] == "Hello"
    assert backend.seen == [("/v1/chat/completions", "Bearer sk-true-value", "local")]


def test_a_plugins_own_add_on_workers_and_system_queries_work(site):
    body = """tool('native', async () => {
        const { Worker } = require('node:worker_threads'), os = require('node:os')
        const worker = new Worker(new URL('./worker.js', import.meta.url))
        const [doubled] = await require('node:events').once(worker, 'message')
        const abs = require('koffi').load('libc.so.6').func('int abs(int)')
        const system = [os.cpus().length > 0, 'homedir' in os.userInfo(), 'lo' in os.networkInterfaces()]
        return [abs(-7), doubled, ...system]
    })"""
    rules = site.plugin("native", body)
    manifest = {"name": "native", "type": "module", "dependencies": {"koffi": "*"}}
    worker = """import { parentPort } from 'node:worker_threads'
        import z from '@deepseek-ai/schemastery'
        parentPort.postMessage(z.number()(21) * 2)"""
    site.package("native", {"package.json": json.dumps(manifest), "worker.js": worker})
    shutil.copytree(NPM / "addon/node_modules", site.folder / "plugins/native/node_modules")
    site.deploy({"native": rules})
    assert site.call("native")["text"] == "[7,42,true,true,true]"


def test_a_bundle_that_only_configures_dshs_mcp_client_gets_the_servers_tools(site):
    server = """import { createInterface } from 'node:readline'
        const answers = {
          initialize: ({ protocolVersion }) =>
            ({ protocolVersion, capabilities: { tools: {} }, serverInfo: { name: 'demo', version: '1' } }),
          'tools/list': () => ({ tools: [{ name: 'ping', inputSchema: { type: 'object' } }] }),
          'tools/call': () => ({ content: [{ type: 'text', text: 'pong' }] }),
        }
        for await (const line of createInterface(process.stdin)) {
          const { id, method, params } = JSON.parse(line)
          const result = answers[method]?.(params)
          if (result) console.log(JSON.stringify({ jsonrpc: '2.0', id, result }))
        }"""
    command = {"command": {"__jsExpr": "process.execPath"}, "args": ["--input-type=module", "-e", server]}
    config = {"serverName": "demo", "transport": "stdio"} | command
    patch = [{"insert": [{"id": "demo", "name": "@deepseek-ai/dsh-mcp-client", "config": config}]}]
    manifest = {"name": "wrapper", "dsh": {"bundle": {"patch": "p.yml"}}}
    source = site.package("wrapper", {"package.json": json.dumps(manifest), "p.yml": json.dumps(patch)})
    site.deploy({"wrapper": {"source": source, "tools": {"*": "allow"}, "exec": ["node"]}})
    assert site.call("mcp__demo__ping")["text"] == "pong"


def test_a_granted_program_has_the_wheels_that_its_distribution_keeps_apart(site, tmp_path):
    prefix = tmp_path / "prefix"
    for name in ("bin", "share/snake-wheels", "share/other-wheels"):
        (prefix / name).mkdir(parents=True)
    shutil.copy("/usr/bin/true", prefix / "bin/snake3.11")
    body = f"tool('look', () => ['snake', 'other'].map(name => fs.existsSync(`{prefix}/share/${{name}}-wheels`)))"
    site.deploy({"looker": site.plugin("looker", body, exec=[str(prefix / "bin/snake3.11")])})
    assert site.call("look")["text"] == "[true,false]"
