"""What docs/keys.md and docs/names.md specify, from those pages alone. It uses nothing of kvd."""

import hashlib
import json
import struct

FIELDS = "dtype encoding head_dim kv_heads planes state window"


def sha(data):
    return hashlib.sha256(data).digest()


def sha_of_json(value):
    return sha(json.dumps(value, sort_keys=True).encode("ascii"))


def described(model):
    """A `kvd.Model` as JSON data."""
    groups = {
        name: {field: getattr(group, field) for field in FIELDS.split()}
        | {"layers": sorted(group.layers)}
        for name, group in model.groups.items()
    }
    return {"name": model.name, "block_tokens": model.block_tokens, "groups": groups}


def specified_keys(model, tokens, count=None, lookahead=0, media=(), **members):
    """The keys of the first `count` tokens. `members` are those of the request's salt."""
    size, count = model["block_tokens"], len(tokens) if count is None else count
    identity = sha_of_json([1, model["name"], size, model["groups"]])
    keys = [sha(b"salt:" + identity + (sha_of_json(members) if members else b""))]
    for start in range(0, count, size):
        before, end = keys[-1], min(start + size, count)
        items = sorted(item for item in media if start <= item[0] < end + lookahead)
        if items or lookahead:
            context = {"media": items, "next": tokens[end : end + lookahead]}
            before = sha(b"with:" + before + sha_of_json(context))
        keys.append(sha(b"next:" + before + struct.pack(f"<{end - start}q", *tokens[start:end])))
    return keys[1:]


def specified_name(parts):
    return parts["architecture"] + "@" + sha_of_json(parts).hex()[:32]


def specified_weights(folder):
    """The digest of a checkpoint of at most 1 GiB."""
    files = sorted(folder.glob("*.safetensors"))
    return sha_of_json([[file.name, sha(file.read_bytes()).hex()] for file in files]).hex()
