"""The entry point."""

import sys

if __name__ == "__main__":
    try:
        from fused_xent.benchmark._command import main
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. The benchmark needs its extra, as in: pip install ".[benchmark]"')
    sys.exit(main())
