"""The entry point."""

import signal
import sys

if __name__ == "__main__":
    # As an interrupt, this signal too lets the command remove its workers and their files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from fused_xent.benchmark._command import main

        sys.exit(main())
    except ModuleNotFoundError as error:
        print(f'{error}. Install the extra, as in: pip install ".[benchmark]"', file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
