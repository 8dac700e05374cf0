import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
from avsweep.trainables.common.allocator import configure_allocator

if sys.argv[1:]:
    configure_allocator()
b"x" * 2**26
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_not_faulted_in_again():
    def count_page_faults(*arguments):
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], env={}))

    assert count_page_faults("kept") < 5 < count_page_faults()
