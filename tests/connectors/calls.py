"""The engine's end of the pipe through which a test drives it."""

import traceback

import cloudpickle


def answer_calls(pipe, driver):
    """Run each function that arrives on the driver, and send back its error or its value."""
    while True:
        function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
        try:
            pipe.send((None, function(driver, *args, **kwargs)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
