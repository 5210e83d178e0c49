"""The source of random input. conftest.py seeds it with the name of each test.

So a test gets the same input whichever tests ran before it, and no two tests get the same.
"""

import random

dice = random.Random()
