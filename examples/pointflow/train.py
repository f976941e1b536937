"""Starts PointFlow's command line, which is also installed as `hk-ode-pointflow`."""

import sys

from hk_ode_pointflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
