import contextlib
import logging
import logging.handlers


@contextlib.contextmanager
def logged():
    """Collect aiocoll's log records, in a rank, where there is no `caplog`."""
    handler = logging.handlers.BufferingHandler(capacity=10**6)
    logging.getLogger("aiocoll").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("aiocoll").removeHandler(handler)
