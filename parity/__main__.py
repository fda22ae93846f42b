import sys

from bert_parity.parity.cli import main

sys.exit(main())
