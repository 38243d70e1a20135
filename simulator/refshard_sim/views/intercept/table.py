"""Linux's system calls that take a path or change a file's metadata."""

import platform
from typing import NamedTuple

_MACHINES = ("x86_64", "aarch64")
_AUDIT_NUMBERS = (0xC000003E, 0xC00000B7)
FIRST_UNKNOWN = 452
"""Calls from here on are refused as if the kernel were older, since one may write in a way that we do not know."""


class Syscall(NamedTuple):
    """`arguments` has a word for each:

    at      a folder's descriptor, for the next path      text    a string
    path    a path; `lpath` if a last link is not followed    int     a number
    fd      a descriptor, in place of a path               in:N    N bytes to read; in:? if the next argument is N
    flags   AT_SYMLINK_NOFOLLOW and its like               out:N   N bytes to fill; out:? likewise
    """

    name: str
    action: str
    arguments: tuple[str, ...]


# Each row has the name, its number on each machine, the method of `Calls` that answers it, and its arguments.
_ROWS = """
open          2   -    open          path int int
creat         85  -    create        path int
openat        257 56   open          at path int int
stat          4   -    inspect       path out:stat
lstat         6   -    inspect       lpath out:stat
newfstatat    262 79   inspect       at path out:stat flags
statx         332 291  inspect       at path flags int out:256
statfs        137 43   inspect       path out:120
access        21  -    inspect       path int
faccessat     269 48   inspect       at path int
faccessat2    439 439  inspect       at path int flags
readlink      89  -    inspect       lpath out:? int
readlinkat    267 78   inspect       at lpath out:? int
getxattr      191 8    inspect       path text out:? int
lgetxattr     192 9    inspect       lpath text out:? int
listxattr     194 11   inspect       path out:? int
llistxattr    195 12   inspect       lpath out:? int
truncate      76  45   truncate      path int
chmod         90  -    alter         path int
fchmod        91  52   alter         fd int
fchmodat      268 53   alter         at path int
chown         92  -    alter         path int int
lchown        94  -    alter         lpath int int
fchown        93  55   alter         fd int int
fchownat      260 54   alter         at path int int flags
utime         132 -    alter         path in:16
utimes        235 -    alter         path in:32
futimesat     261 -    alter         at path in:32
utimensat     280 88   alter         at path in:32 flags
setxattr      188 5    alter         path text in:? int int
lsetxattr     189 6    alter         lpath text in:? int int
fsetxattr     190 7    alter         fd text in:? int int
removexattr   197 14   alter         path text
lremovexattr  198 15   alter         lpath text
fremovexattr  199 16   alter         fd text
mkdir         83  -    make_folder   lpath int
mkdirat       258 34   make_folder   at lpath int
mknod         133 -    make_node     lpath int int
mknodat       259 33   make_node     at lpath int int
symlink       88  -    make_symlink  text lpath
symlinkat     266 36   make_symlink  text at lpath
link          86  -    link          lpath lpath
linkat        265 37   link          at lpath at lpath int
rename        82  -    rename        lpath lpath
renameat      264 38   rename        at lpath at lpath
renameat2     316 276  rename        at lpath at lpath int
unlink        87  -    remove        lpath
unlinkat      263 35   remove        at lpath int
rmdir         84  -    remove_folder lpath
getdents64    217 61   list_folder   int int int
chdir         80  49   change_folder path
fchdir        81  50   change_folder fd
getcwd        79  17   name_folder   int int
execve        59  221  execute       path
execveat      322 281  execute       at path int int flags
bind          49  200  bind          int in:? int
rt_sigaction  13  134  keep_waiting  int int
seccomp       317 277  -
getdents      78  -    refuse
open_by_handle_at 304 265 refuse
io_uring_setup 425 425 refuse
openat2       437 437  refuse
"""


class Machine(NamedTuple):
    audit_number: int
    syscalls: dict[int, Syscall]

    def number_of(self, name: str) -> int:
        return next(number for number, syscall in self.syscalls.items() if syscall.name == name)


def this_machine() -> Machine | None:
    if platform.machine() not in _MACHINES:
        return None
    column = _MACHINES.index(platform.machine())
    rows = [line.split() for line in _ROWS.replace("out:stat", f"out:{(144, 128)[column]}").strip().splitlines()]
    known = [row for row in rows if row[1 + column] != "-"]
    syscalls = {int(row[1 + column]): Syscall(row[0], row[3], tuple(row[4:])) for row in known}
    return Machine(_AUDIT_NUMBERS[column], syscalls)
