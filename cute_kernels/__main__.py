import sys

from cute_kernels.cli.main import main

sys.exit(main())
