"""A small proxy that has one vLLM server do the prefill, and another the decode.

    python examples/vllm_proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200

It knows nothing of kvd: it only passes `kv_transfer_params` on. It needs aiohttp, as vLLM does.
"""

import argparse

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web

PREFILL_ONLY = {
    "max_tokens": 1,
    "stream": False,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
}
DECODE_ONLY = ("max_completion_tokens", "min_tokens", "stream_options", "n")


def make_app(prefill_url, decode_url):
    app = web.Application(client_max_size=256 << 20)
    session_key = web.AppKey("session", ClientSession)

    async def keep_session(app):
        # Generation takes as long as it takes, and vLLM does the queueing.
        async with ClientSession(timeout=ClientTimeout(), connector=TCPConnector(limit=0)) as s:
            app[session_key] = s
            yield

    async def complete(request):
        try:
            body = dict(await request.json())
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the body must be a JSON object") from None
        headers = {k: v for k, v in request.headers.items() if k.lower() == "authorization"}

        def post(url, json):
            return app[session_key].post(url + request.path, json=json, headers=headers)

        first = {k: v for k, v in body.items() if k not in DECODE_ONLY} | PREFILL_ONLY
        try:
            async with post(prefill_url, first) as reply:
                if not reply.ok:
                    return await relay(request, reply)
                body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
            async with post(decode_url, body) as reply:
                return await relay(request, reply)
        except ClientError as error:
            raise web.HTTPBadGateway(text=f"a vLLM server did not answer: {error}") from None

    app.cleanup_ctx.append(keep_session)
    app.add_routes(web.post(path, complete) for path in ("/v1/completions", "/v1/chat/completions"))
    return app


async def relay(request, reply):
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    await response.prepare(request)
    async for chunk in reply.content.iter_any():
        await response.write(chunk)
    return response


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prefill", required=True, metavar="URL")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    # Cancelling a handler closes its request to vLLM, which then stops generating.
    app = make_app(args.prefill.rstrip("/"), args.decode.rstrip("/"))
    web.run_app(app, host=args.host, port=args.port, handler_cancellation=True)
