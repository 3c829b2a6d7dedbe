"""Where chat templates come from, and whether each program renders them as transformers does."""

import json
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo as zoo
from assertions import assert_contains_values, assert_error, expect_error, get_note_codes
from commands import run_cli_expecting_error
from gpt2port.export import chat_template, llama_cpp_jinja, render_jinja
from gpt2port.export.chat_template import SAMPLE_CHATS, build_messages, render_chats
from gpt2port.tokenizer import Tokenizer
from gpt2port.verification.runtimes import llama_cpp
from models import TinyGPT2

CHAT = [("user", "a <b> & é"), ("assistant", "the fox"), ("user", "dog")]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]
NAMED_TOKENS = (
    "  {% if tools is not none or documents is not none %}TOOLS{% endif %}{{ bos_token }}{% for m in messages %}"
    "{{ user_token if m.role == 'user' else assistant_token }}{{ m.content }}{{ eos_token }}{{ pad_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ assistant_token }}{% endif %}"
)
TEMPLATES = {
    "named_tokens": NAMED_TOKENS,
    "tojson": "{% for m in messages %}{{ m | tojson }}{{ m | tojson(indent=1, sort_keys=true) }}{% endfor %}",
    "generation_scope": "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
    "defined_names": "{{ [tools is defined, documents is defined, raise_exception is defined, sep_token is defined] }}",
}


def save_tokenizer(template, directory="source"):
    """Return transformers' tokenizer, after saving it with custom named tokens and `template`."""
    named_tokens = {"user_token": '<|"user"|>', "assistant_token": "<|assistant|>"}
    tokenizer = peers.require_module("transformers").GPT2Tokenizer.from_pretrained(
        zoo.save_tokenizer("bpe_pair", directory).directory,
        extra_special_tokens=named_tokens,
        pad_token="<pad>",
        bos_token=None,
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return tokenizer


def load_template(directory):
    return peers.require_module("transformers").AutoTokenizer.from_pretrained(directory).chat_template


@pytest.mark.parametrize("name", TEMPLATES)
def test_renderer_matches_transformers(name):
    expected = save_tokenizer(TEMPLATES[name]).apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert render_chats(Tokenizer.find(Path("source")), [CHAT])[0].prompt == expected


@pytest.fixture
def _require_llama_server():
    peers.require_program("llama-server")


@pytest.mark.usefixtures("_require_llama_server")
@pytest.mark.parametrize("has_reasoning", [False, True])
def test_llama_cpp_defaults_are_undefined_and_explicit_values_apply(has_reasoning):
    explicit = {"date_string": "26 Jul 2024", "datetime": "noon"} | (
        {"enable_thinking": False} if has_reasoning else {}
    )
    reasoning = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" * has_reasoning
    template = "".join(
        f"{{{{ {name} if {name} is defined else 'undefined' }}}};" for name in {*explicit, "enable_thinking"}
    )
    template += "{% for m in messages %}{{ m.role }}: " + reasoning + "{{ m.content }}\n{% endfor %}"
    tokenizer = save_tokenizer(template)
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source")
    gpt2port.convert("source", "model.gguf")
    with llama_cpp.start_server(Path("model.gguf"), len(tokenizer)) as server:
        for variables in ({}, explicit):
            actual = server.send_request("/apply-template", messages=MESSAGES, chat_template_kwargs=variables)["prompt"]
            assert actual == tokenizer.apply_chat_template(MESSAGES, tokenize=False, **variables)


@pytest.mark.quick
@pytest.mark.parametrize("adds_bos", [False, True])
def test_gguf_reports_the_bos_that_llama_cpp_adds_to_chats(adds_bos):
    directory = zoo.save_tokenizer("bpe_pair", "source").directory
    tokenizer = peers.require_module("transformers").GPT2Tokenizer.from_pretrained(directory, add_bos_token=adds_bos)
    tokenizer.chat_template = zoo.CHAT_TEMPLATE
    tokenizer.save_pretrained("source")
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source")
    notes = gpt2port.convert("source", "model.gguf", verify=False).notes
    assert ("chat_bos_added" in get_note_codes(notes)) == adds_bos


@pytest.mark.usefixtures("_require_llama_server")
def test_llama_cpp_prompt_matches_transformers():
    tokenizer = save_tokenizer(NAMED_TOKENS)
    stop_ids = [tokenizer.pad_token_id, tokenizer.eos_token_id]  # llama.cpp's eos_token is the first
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source", eos_token_id=stop_ids)
    gpt2port.convert("source", "model.gguf")
    with llama_cpp.start_server(Path("model.gguf"), len(tokenizer)) as server:
        actual = server.send_request("/apply-template", messages=MESSAGES)["prompt"]
    assert actual == tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    gpt2port.convert("model.gguf", "output", to="hf", verify=False)
    assert load_template("output") == NAMED_TOKENS


def test_template_that_prints_the_date_is_refused_for_ollama():
    tokenizer = save_tokenizer("{{ strftime_now('%Y') if strftime_now is defined else 2024 }}" + zoo.CHAT_TEMPLATE)
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source")
    assert_error(run_cli_expecting_error("convert", "source", "--to", "ollama"), "tokenizer_error", "strftime_now")


@pytest.mark.quick
@pytest.mark.parametrize("own_template", [None, "{{ messages }}"])
def test_adjacent_template_is_used_unless_the_tokenizer_has_one(own_template):
    tokenizer = save_tokenizer(own_template, "tokenizer")
    Path("run").mkdir()
    torch.save(TinyGPT2(n_vocab=len(tokenizer)).build_nanogpt_checkpoint(), "run/model.pt")
    Path("run/chat_template.jinja").write_text(zoo.CHAT_TEMPLATE)
    gpt2port.convert("run/model.pt", "output", to="hf", tokenizer="tokenizer")
    assert load_template("output") == (own_template or zoo.CHAT_TEMPLATE)


def test_adjacent_template_is_added_to_gpt2s_tokenizer(real_124m):
    TinyGPT2(n_vocab=50257, n_embd=8, n_head=2).save_hf("source", eos_token_id=50256)
    Path("source/chat_template.jinja").write_text(zoo.CHAT_TEMPLATE)
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert load_template("output") == zoo.CHAT_TEMPLATE


@pytest.mark.quick
def test_hidden_files_are_not_named_templates():
    templates = {"default": zoo.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    TinyGPT2(n_vocab=len(save_tokenizer(templates))).save_hf("source")
    Path("source/additional_chat_templates/._tool_use.jinja").write_bytes(b"\x00\x05\x16\x07\xb0")
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert load_template("output") == templates


# Each construct, and its name in the error.
UNSUPPORTED_IN_LLAMA_CPP = {
    "{{ '{}: {}'.format(m.role, m.content) }}": ".format()",
    "{{ '%s' % m.content }}": "%",
    "{{ '%s' | format(m.content) }}": "|format",
    "{{ ' '.join([m.content, 'x']) }}": ".join()",
    "{{ m.content.splitlines() | first }}": ".splitlines()",
    "{{ loop.cycle('A', 'B') }}": ".cycle()",
    "{{ [m.role] | map('upper') | join }}": "|map",
    "{{ loop.index is le(1) }}": "is le",
    "{{ loop.index is divisibleby 2 }}": "without parentheses",
    "{{ m.content | replace('a', 'b', 1) }}": "replace with a count",
    "{{ m.content.replace('a', 'b', 1) }}": "replace with a count",
    "{{ messages.0.role }}": "messages.0",
    "{{ dict(a=1).a }}": "dict()",
    "{% if tools %}{{ loop.index // 2 }}{% endif %}": "//",
    "{% if tools %}{% else %}{{ m.role | center(9) }}{% endif %}": "|center",
    "{{ loop.index ** 2 }}": "**",
    "{{ -loop.index }}": "unary -",
    "{{ 0 < loop.index < 2 }}": "chained comparison",
    "{% with a = 1 %}{{ a }}{% endwith %}": "{% with %}",
    "{% raw %}a{% endraw %}": "{% raw %}",
    "{{ '\\u00e9' }}": "\\u",
    "{{ m.name in ['a'] }}": "undefined",
    "{{ missing_function(1) }}": "undefined",
    "{{ raise_exception('tools are required') }}": "tools are required",
}
# llama-server runs each of these, and builds another prompt than transformers.
DIFFERENT_IN_LLAMA_CPP = [
    "{{ m.get('name') }}{{ 'a' ~ none }}{{ [1, 'b'] }}{{ m }}",
    "{{ m.content[:6] }}|{{ m.content | length }}",
    "{{ m.content | upper }}",
    "{{ m.content.split() | join(' ') }}",
    "{{ m.content.lower() }}",
    "{% set s = s + m.content %}{{ s }}",
    "{% set s %}{{ s }}{{ m.content }}{% endset %}{{ s }}",
    "{% if loop.first %}{% set s = 'A' %}{% endif %}{{ s }}",
]
# Templates in the style of common chat models.
COMMON_TEMPLATES = {
    "chatml": "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    "llama3": "{%- if not tools is defined %}{%- set tools = none %}{%- endif %}"
    "{%- if messages[0]['role'] == 'system' %}{{- messages[0].content }}{%- set messages = messages[1:] %}"
    "{%- endif %}"
    "{%- if tools is not none %}{%- for t in tools %}{{- t | tojson(indent=4) }}{%- endfor %}{%- endif %}"
    "{%- for m in messages %}{%- if not (m.role == 'ipython' or 'tool_calls' in m) %}"
    "{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim }}{%- endif %}{%- endfor %}",
    "qwen3": "{%- set ns = namespace(last=messages | length - 1) %}{%- for m in messages[::-1] %}"
    "{%- if m.content is string and not m.content.startswith('<tool_response>') %}{%- set ns.last = loop.index0 %}"
    "{%- endif %}{%- endfor %}{%- for m in messages %}{{- m.role + m.content.split('</think>')[-1].lstrip('\\n') }}"
    "{%- if m.tool_calls %}{{- m.tool_calls | tojson }}{%- endif %}{%- endfor %}",
    "zephyr": "{% for m in messages %}\n{% if m['role'] == 'user' %}\n{{ '<|user|>\\n' + m['content'] + eos_token }}\n"
    "{% else %}\n{{ '<|assistant|>\\n' + m['content'] }}\n{% endif %}\n"
    "{% if loop.last and add_generation_prompt %}\n{{ '<|assistant|>' }}\n{% endif %}\n{% endfor %}",
    "dialogpt": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}",
    "unreached_calls": "{% for m in messages %}{% if m.role == 'tool' %}{{ dict(a=ids.pop()) | unique }}"
    "{% set count = count + 1 %}{% endif %}{{ m.role[:4] | upper }}{{ m.content if m.content | length }}{% endfor %}",
    "shadowed_namespace": "{% set namespace = 'é' %}{% for m in messages %}{{ namespace }}"
    "{{ m.content | tojson }}{% endfor %}",
    "think_suffix": zoo.CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>{% if not enable_thinking %}</think>"
    "{% endif %}{% endif %}",
    "thinking_opt_out": zoo.CHAT_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "thinking_opt_in": zoo.CHAT_TEMPLATE + "{% if enable_thinking %}<reasoning>{% endif %}",
    "tool_branch": "{% if tools %}{{ '{}'.format(tools) }}{% endif %}" + zoo.CHAT_TEMPLATE,
    "tool_calls": "{% for m in messages %}{% if 'tool_calls' in m and m['tool_calls'] %}{{ '{}'.format(m) }}{% endif %}"
    "{% set flag = flag if flag is defined else false %}"
    "{% set text = m.content %}{% set text = text + ' is ge 1.0' %}{{ text if m is not none else 1.5 }}{% endfor %}",
}
ALTERNATING_ROLES = (  # it rejects a chat with a system message
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '### Instruction:\\n' if m.role == 'user' else '### Response:\\n' }}{{ m.content.strip() }}{% endfor %}"
)
WITHOUT_SYSTEM_ROLE = "{% for m in messages %}{{ m.content if m.role != 'system' }}{% endfor %}"
EVERY_SUPPORTED_CALL = (
    "{% for m in messages %}{{ m.content }}{% set s = m.role + ' dog' %}{% set words = s.split() %}"
    "{{ s | capitalize | lower | title | upper | trim | replace('A', 'b') | indent(2) | safe | string | default('') }}"
    "{{ -2 | abs | float | int }}{{ words | sort | reverse | list | first }}{{ words | last | length }}"
    "{{ words | select('equalto', 'dog') | reject('equalto', 'a') | join }}{{ {'k': 1} | dictsort | length }}"
    "{% for key, value in {'k': s} | items %}{{ value | tojson }}{% endfor %}"
    "{{ messages | selectattr('role') | rejectattr('role', 'equalto', 'user') | map(attribute='role') | join }}"
    "{{ s.capitalize().lower().title().upper().strip().lstrip().rstrip().replace('A', 'b').rsplit() | join }}"
    "{{ m.get('role') if s.startswith('a') or s.endswith('g') }}{% set d = {'k': s} %}"
    "{{ d.keys() | join }}{{ d.values() | join }}{% for key, value in d.items() %}{{ key }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def reference_tokenizer(monkeypatch):
    """Save a model in `source`. These templates are trusted, so they are rendered without a subprocess."""
    peers.require_program("llama-server")
    tokenizer = save_tokenizer(zoo.CHAT_TEMPLATE)
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source")
    run_subprocess = chat_template.subprocess.run

    def run_in_process(command, **options):
        if render_jinja.__name__ not in command:
            return run_subprocess(command, **options)
        return CompletedProcess(command, 0, json.dumps(render_jinja._render_chats(**json.loads(options["input"]))))

    monkeypatch.setattr(chat_template.subprocess, "run", run_in_process)
    return tokenizer


def write_refused_gguf(monkeypatch, construct, *values):
    """Assert that a template with `construct` in its loop is refused, and write model.gguf without that validation."""
    template = "{% set s = '' %}{% for m in messages %}" + construct + "{{ m.content }}{% endfor %}"
    Path("source/chat_template.jinja").write_text(template, encoding="utf-8")
    with expect_error("tokenizer_error", "llama-server", *values):
        gpt2port.convert("source", "model.gguf", dry_run=True)
    with monkeypatch.context() as patch:
        patch.setattr("gpt2port.export.sidecar_files.validate_for_llama_cpp", lambda tokenizer: None)
        gpt2port.convert("source", "model.gguf", verify=False, force=True)
    return template


def render_in_llama_server(vocab_size):
    with llama_cpp.start_server(Path("model.gguf"), vocab_size) as server:
        return [
            server.send_request("/apply-template", messages=build_messages(chat))["prompt"] for chat in SAMPLE_CHATS
        ]


def render_in_transformers(tokenizer, template):
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(list(map(build_messages, SAMPLE_CHATS)), **options)


def test_gguf_is_refused_for_each_construct_on_which_llama_server_exits(reference_tokenizer, monkeypatch):
    for construct, name in UNSUPPORTED_IN_LLAMA_CPP.items():
        write_refused_gguf(monkeypatch, construct, name)
        with pytest.raises(RuntimeError, match="llama-server"):
            render_in_llama_server(len(reference_tokenizer))


def test_gguf_is_refused_if_llama_server_would_build_another_prompt(reference_tokenizer, monkeypatch):
    for construct in DIFFERENT_IN_LLAMA_CPP:
        template = write_refused_gguf(monkeypatch, construct)
        actual = render_in_llama_server(len(reference_tokenizer))
        assert actual != render_in_transformers(reference_tokenizer, template)
        emulated = render_chats(Tokenizer.find(Path("source")), SAMPLE_CHATS, as_llama_cpp=True)
        assert [rendering.prompt for rendering in emulated] == actual


@pytest.mark.parametrize(
    ("layout", "construct"),
    [
        ("gguf", "{{ m.content.partition('</think>')[2] if '</think>' in m.content else m.content }}"),
        ("gguf", "{{ '{}'.format(loop.index) if loop.index > 30 }}{{ m.content }}"),
        ("gguf", "{{ m.content[:100] }}"),
        ("ollama", "{{ m.content if loop.revindex < 30 }}"),
    ],
)
def test_construct_that_only_a_long_chat_reaches_is_refused(reference_tokenizer, layout, construct):
    Path("source/chat_template.jinja").write_text("{% for m in messages %}" + construct + "{% endfor %}")
    with expect_error("tokenizer_error", "chat template"):
        gpt2port.convert("source", to=layout, dry_run=True)


@pytest.mark.quick
def test_template_is_rendered_with_a_path_object_in_sys_path(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, Path.cwd()])
    expected = save_tokenizer(zoo.CHAT_TEMPLATE).apply_chat_template(
        build_messages(SAMPLE_CHATS[0]), tokenize=False, add_generation_prompt=True
    )
    assert render_chats(Tokenizer.find(Path("source")), SAMPLE_CHATS[:1])[0].prompt == expected


def test_llama_server_renders_common_templates_and_every_supported_call(reference_tokenizer):
    assert all(f"| {name}" in EVERY_SUPPORTED_CALL for name in llama_cpp_jinja.SUPPORTED_FILTERS)
    assert all(f".{name}(" in EVERY_SUPPORTED_CALL for name in llama_cpp_jinja.SUPPORTED_METHODS)
    for template in [*COMMON_TEMPLATES.values(), EVERY_SUPPORTED_CALL]:
        Path("source/chat_template.jinja").write_text(template, encoding="utf-8")
        gpt2port.convert("source", "model.gguf", verify=False, force=True)
        assert render_in_llama_server(len(reference_tokenizer)) == render_in_transformers(reference_tokenizer, template)


def test_proof_compares_chat_prompts_with_non_ascii_text(reference_tokenizer, monkeypatch):
    Path("source/chat_template.jinja").write_text("{{ strftime_now('%d') }}" + ALTERNATING_ROLES)
    proof = gpt2port.convert("source", "model.gguf", prove=True).verification.checks[-1]
    assert proof.code == "program_match"
    assert_contains_values(proof.detail, "2 chats")

    Path("source/chat_template.jinja").write_text(WITHOUT_SYSTEM_ROLE)
    assert gpt2port.convert("source", "model.gguf", prove=True, force=True).verified

    write_refused_gguf(monkeypatch, "{{ m.content | lower }}", "élan")
    proof = gpt2port.verify("model.gguf", prove=True).checks[-1]
    assert proof.code == "program_mismatch"
    assert_contains_values(proof.detail, "'Élan", "'élan")
