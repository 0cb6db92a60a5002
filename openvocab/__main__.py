import sys

from openvocab.cli import main

sys.exit(main())
