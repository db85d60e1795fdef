from kvd.protocol.wire import model_message
from kvd.v1 import kvd_pb2 as pb
from tests.daemon.helpers import run_kvd
from tests.daemon.observe.test_hits import engine, put, tell


def test_figures_models_and_near_matches_stay_with_their_tenant(host):
    red, blue = host["red"], host["blue"]
    model, description = engine("secret plan")
    tell(red, model, description)
    put(red.client, model, 2)
    red.client.retain(model, model.keys(range(8)), "chat", ttl=3600)
    tokens = pb.Tokens(hit={"pool": 30}, missed={"evicted": 10})
    red.call("Report", pb.ReportRequest(model=model_message(model), tokens=tokens))

    other = engine("chat", dtype="bfloat16")
    assert tell(red, *other) == [("secret plan", {"dtype": ("bfloat16", "float32")})]
    assert tell(blue, *other) == tell(host, *other) == []
    assert not blue.call("Report", pb.ReportRequest(model=model_message(model))).described
    seen = blue.status()
    assert (seen.tokens, seen.retentions, list(seen.tenant_tokens)) == (pb.Tokens(), 0, ["blue"])
    assert "secret plan" not in str(seen)
    assert red.status().tokens == host.status().tenant_tokens["red"] == tokens
    assert red.status().retentions == 1
    assert host.metric("kvd_hit_tokens_total", tenant="red") == 30

    text = run_kvd("status", "--socket", host.socket).stdout
    assert "secret plan of tenant red: " in text
    (row,) = (line.split() for line in text.splitlines() if line.startswith("red "))
    assert row[-2:] == ["75.0%", red.socket]
