"""The `restride` command's entry point. It is outside the package so that it runs before that is
imported: until there is something to clean up, Ctrl-C ends the process without a traceback."""

import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import

_takes_interrupts = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
if _takes_interrupts:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)


def main() -> int:
    from restride import _cli

    try:
        return _cli.main()
    finally:
        if _takes_interrupts:
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
