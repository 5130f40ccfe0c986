"""Python's keywords are the flags of the command, its messages name them, and pt2-python(7) lists them."""

import ast
import inspect
import re

import pt2kit
import pt2kit.distributed
import pt2kit.serve
import pt2kit.transformers
import pytest
import torch
from harness import COMMANDS, ROOT, checkpoint, run
from pt2kit._messages import with_keywords

PAGE = (ROOT / "man/pt2-python.7.md").read_text()


def flags_of(command):
    """Says of each flag whether it takes a value."""
    found = re.findall(r"^  (?:-\w,)?--([-\w]+)( [A-Z])?", run(f"{command} --help").stdout, re.MULTILINE)
    return {flag: bool(value) for flag, value in found if flag not in ("help", "json", "markdown")}


def keywords_of(function):
    return {
        name: item for name, item in inspect.signature(function).parameters.items() if item.kind is item.KEYWORD_ONLY
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_a_keyword_and_every_keyword_a_flag(command):
    function, flags = getattr(pt2kit, command.replace("-", "_")), flags_of(command)
    keywords = {name.replace("_", "-"): item for name, item in keywords_of(function).items()}
    assert keywords.keys() - {"progress", "output"} == flags.keys() - {"output"}
    for flag, takes_value in flags.items():
        assert flag == "output" or (keywords[flag].annotation is bool) != takes_value, flag
        assert with_keywords(f"add --{flag}.") == f"add {flag.replace('-', '_')}={'' if takes_value else True}."


def test_the_library_knows_every_keyword_of_live_weights_and_publishers():
    source = checkpoint({"a": torch.ones(2)})
    weights, publisher = pt2kit.load(source), pt2kit.Publisher("channel")
    for function, *arguments in [
        (pt2kit.load, "absent"),
        (pt2kit.attach, "absent", {"a": torch.ones(2)}),
        (weights.prepare, "absent"),
        (weights.apply_delta, "absent"),
        (weights.prepare_pull, "absent"),
        (weights.pull, "absent"),
        (publisher.publish, "absent"),
        (publisher.publish_delta, "absent"),
        (publisher.revert, "absent"),
    ]:
        for name, item in keywords_of(function).items():
            value = True if item.annotation is bool else print if name == "progress" else "1"
            with pytest.raises(pt2kit.Error) as caught:
                function(*arguments, **{name: value})
            assert "there is no option" not in str(caught.value), (function, name)


@pytest.mark.parametrize(
    ("native", "expected"),
    [
        ("by more than --max-change 0.05:\n  a", "by more than max_change=0.05:\n  a"),
        ("If you know that, add --allow unread", 'If you know that, add allow="unread"'),
        ("choose with --recipe transformers or --recipe vllm", 'choose with recipe="transformers" or recipe="vllm"'),
        ("a has no model '--only'; --model takes one of: b", "a has no model '--only'; model= takes one of: b"),
        ("write a copy with -o, and give --inputs FILE.", "write a copy with output=, and give inputs=FILE."),
        ("name a tie with --tie NAME=OTHER.", "name a tie with tie={NAME: OTHER}."),
        ("--only emb.* matches nothing (--strict)", 'only="emb.*" matches nothing (strict=True)'),
        ("'pt2 make-delta --like TARGET' makes one", "pt2kit.make_delta(like=TARGET) makes one"),
        ("'pt2 publish CHANNEL MODEL' makes one", "pt2kit.publish(CHANNEL, MODEL) makes one"),
        ("the option max-change: expected a number", "the keyword max_change: expected a number"),
        ("cannot open models--org--only/-o or a --nothing", "cannot open models--org--only/-o or a --nothing"),
        ("with: aws configure export-credentials --profile a", "with: aws configure export-credentials --profile a"),
    ],
)
def test_a_message_names_keywords(native, expected):
    assert with_keywords(native) == expected


@pytest.mark.parametrize("prefix", ["teacher.", "it's a \\ "])
def test_the_keywords_that_a_refusal_suggests_can_be_pasted(prefix):
    weights = pt2kit.load({f"layer.{i}": torch.zeros(2) for i in range(3)})
    step = {f"{prefix}layer.{i}": torch.ones(2) for i in range(3)}
    with pytest.raises(pt2kit.Error) as caught:
        weights.apply_delta(step)
    assert "--" not in str(caught.value)
    weights.apply_delta(step, **eval(f"dict({str(caught.value).splitlines()[-1]})"))
    assert torch.from_dlpack(weights["layer.2"]).tolist() == [1, 1]


def test_a_warning_and_a_publishers_error_name_what_python_has():
    publisher = pt2kit.Publisher("channel")
    with pytest.warns(UserWarning, match='rename={"module.": ""} would drop it'):
        publisher.publish({"module.a": torch.ones(2), "module.b": torch.ones(2)})
    with pytest.raises(pt2kit.Error, match=r"publish_delta\(\) publishes the others"):
        publisher.publish({"module.a": torch.zeros(2)})


def public_callables():
    for module in (pt2kit, pt2kit.distributed, pt2kit.transformers, pt2kit.serve):
        prefix = f"{module.__name__}.".removeprefix("pt2kit.")
        for name in module.__all__:
            item = getattr(module, name)
            if name not in ("Weights", "Tensor", "PreparedDelta", "Follower", "Error"):  # Only pt2kit makes these.
                yield prefix + name, item
            if inspect.isclass(item) and name != "PublishCallback":  # Only a Trainer calls its methods.
                members = {key: value for key, value in vars(item).items() if not key.startswith("_")}
                yield from ((f"{name}.{key}", value) for key, value in members.items() if callable(value))


def parameters_of(function):
    parameters = [item for name, item in inspect.signature(function).parameters.items() if name != "self"]
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in parameters]))


def test_the_reference_has_every_signature():
    groups = dict(re.findall(r"^\| \*([A-Z]+)\* \| (.*) \|$", PAGE, re.MULTILINE))
    shown = {}
    for name, parameters in re.findall(
        r"^([\w.]+)\((.*?)\)(?: -> [^\n]*)?$",
        "".join(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)),
        re.MULTILINE | re.DOTALL,
    ):
        for group, keywords in groups.items():
            parameters = parameters.replace(group, keywords.replace("`", ""))
        shown[name] = ast.unparse(ast.parse(f"def f({parameters}): pass").body[0].args)
    assert {name: f"({text})" for name, text in shown.items()} == {
        name: parameters_of(item) for name, item in public_callables()
    }


def test_the_reference_has_every_property():
    for kind in (pt2kit.Weights, pt2kit.Tensor, pt2kit.PreparedDelta, pt2kit.Follower):
        names = [name for name, item in vars(kind).items() if isinstance(item, property) and not name.startswith("_")]
        assert names and all(f"`{kind.__name__}.{name}`" in PAGE for name in names)
