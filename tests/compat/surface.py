"""Reads what is public from whichever `kvd` it runs with. Each reader gives a set of facts."""

import argparse
import ast
import dis
import importlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
import urllib.request
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

import kvd

PACKAGE = Path(kvd.__file__).parent


def python_names():
    facts = set()
    for name in kvd.__all__:
        value = getattr(kvd, name)
        if not inspect.isclass(value):
            facts |= _signature(name, value)
            continue
        facts |= {f"{name} is a {base.__name__}" for base in value.__mro__}
        if inspect.isfunction(value.__init__):
            stored = (i for i in dis.get_instructions(value.__init__) if i.opname == "STORE_ATTR")
            facts |= {f"{name}.{i.argval}" for i in stored if i.argval[0] != "_"}
            # Users get a client, a cache or a lease from calls, and never construct one.
            if not value.__module__.startswith("kvd.client"):
                facts |= _signature(name, value.__init__)
        for member, attribute in inspect.getmembers(value):
            if member[0] != "_" or member in ("__enter__", "__exit__"):
                facts.add(f"{name}.{member}")
                if inspect.isfunction(attribute):
                    facts |= _signature(f"{name}.{member}", attribute)
    return facts


def _signature(name, function):
    """A new parameter changes no fact, if it has a default and moves no other."""
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    return {f"{name} requires {required}"} | {
        f"{name} takes {p.replace(annotation=p.empty)} "
        + ("by keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"at {position}")
        for position, p in enumerate(parameters)
    }


def commands_and_flags():
    top = _help()
    facts = {f"kvd {flag}" for flag in re.findall(r"--[\w-]+", top)}
    for command in re.search(r"{(.+?)}", top)[1].split(","):
        text = _help(command)
        usage = text.partition("\n\n")[0]
        facts |= {f"kvd {command} {word}" for word in re.findall(r"\[(-[\w-]+|[A-Za-z]+)", usage)}
        if parts := re.search(r"^ +PART +([\w, ]+)", text, re.MULTILINE):
            facts |= {f"kvd {command} {part}" for part in re.findall(r"\w+", parts[1])}
    return facts


def _help(*command):
    from kvd.cli import main

    with (
        mock.patch.object(sys, "argv", ["kvd", *command, "--help"]),
        mock.patch.dict(os.environ, COLUMNS="10000", NO_COLOR="1"),
        redirect_stdout(io.StringIO()) as text,
        suppress(SystemExit),
    ):
        main()
    return text.getvalue()


def setting_names():
    return [flag.replace("-", "_") for flag in re.findall(r"\[--([\w-]+)", _help("serve"))]


def settings(loader, names):
    """What each of some values becomes as a flag, a variable, and a key in a file."""
    loader, parser = importlib.import_module(loader), argparse.ArgumentParser()
    loader.add_flags(parser)
    values = [7, 0.5, True, "off", "64MiB", "90%", "[::1]:9", "a,b", "nhd", "debug", "dma"]
    facts = set()
    with (
        tempfile.NamedTemporaryFile(suffix=".toml") as file,
        mock.patch.dict(os.environ, clear=True),
    ):
        for name, value in ((n, v) for n in names if n != "config" for v in values):
            line, text = f"{name} = {json.dumps(value)}", json.dumps(value).strip('"')
            flag, variable = f"--{name.replace('_', '-')}={text}", f"KVD_{name.upper()}"
            Path(file.name).write_text(line)
            for way, flags, variables in (
                (flag, [flag], {}),
                (f"{variable}={text}", [], {variable: text}),
                (f"{line} in KVD_CONFIG", [], {"KVD_CONFIG": file.name})
                if isinstance(value, str)
                else (f"{line} in --config", [f"--config={file.name}"], {}),
            ):
                with mock.patch.dict(os.environ, variables), suppress(kvd.InvalidRequest):
                    found = getattr(loader.load(parser.parse_args(flags)), name)
                    # As a list of networks, `true` loads, but no daemon ever started with it.
                    if not (value is True and isinstance(found, tuple)):
                        facts.add((name, way, found))
    return facts


def variables():
    """Those that the code names in full. The settings' own are made from their names."""
    strings = (node.value for node in _nodes(PACKAGE) if isinstance(node, ast.Constant))
    return {text for text in strings if re.fullmatch(r"KVD_[A-Z_]+", str(text))}


def protocols():
    facts = set()
    for path in PACKAGE.glob("v1/*_pb2.py"):
        described = importlib.import_module(f"kvd.v1.{path.stem}").DESCRIPTOR
        file = FileDescriptorProto.FromString(described.serialized_pb)
        for service in file.service:
            facts |= {f"{file.package}.{service.name} {method}" for method in service.method}
        facts |= _types(file.package, file.message_type, file.enum_type)
    return facts


def _types(scope, messages, enums):
    facts = {f"{scope}.{enum.name} {value}" for enum in enums for value in enum.value}
    for message in messages:
        name = f"{scope}.{message.name}"
        facts |= {name, *(f"{name} {field}" for field in message.field)}
        facts |= _types(name, message.nested_type, message.enum_type)
    return facts


def declared_metrics():
    """The daemon's, with those that it shows only if it has a GPU or a directory."""
    for path in PACKAGE.rglob("metrics.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        if "connectors" not in parts:
            importlib.import_module(".".join(parts))
    return {f"{m.type} {m.name}" for m in REGISTRY.collect() if m.name.startswith("kvd_")}


def scraped(address):
    """A running daemon's metrics, and their series."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=60) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    families = [family for family in families if family.name.startswith("kvd_")]
    return {f"{family.type} {family.name}" for family in families} | {
        f"{sample.name} {sorted(sample.labels.items())}"
        for family in families
        for sample in family.samples
    }


def vllm_connector():
    """Its module path, settings and counters. They are read from the source: vLLM is not here."""
    from kvd.connectors.vllm import register

    factory = "vllm.distributed.kv_transfer.kv_connector.factory"
    with mock.patch.dict(sys.modules, {factory: mock.MagicMock()}):
        register()
        name, module, cls = sys.modules[factory].KVConnectorFactory.register_connector.call_args[0]
    source = ast.parse((PACKAGE.parent / f"{module.replace('.', '/')}.py").read_text())
    assert cls in [node.name for node in source.body if isinstance(node, ast.ClassDef)]
    facts = {f"{name} is {module}.{cls}"}
    for node in _nodes(PACKAGE / "connectors"):
        match node:
            case ast.ClassDef(name="Settings", body=body):
                facts |= {f"setting {n.target.id}" for n in body if isinstance(n, ast.AnnAssign)}
            case ast.Assign(targets=[ast.Name(id="COUNTERS")], value=ast.Dict(keys=keys)):
                facts |= {f"counter {key.value}" for key in keys}
            case ast.Constant(value=str(text)) if text.startswith("vllm:"):
                facts.add(f"metric {text}")
    return facts


def _nodes(folder):
    for path in folder.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_bytes()))
