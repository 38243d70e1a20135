"""Makes random file calls in each folder under the working one, and prints all that they return."""

import errno
import os
import random
import shutil
import stat
import sys

NAMES = ("a", "b", "c")


def populate(folder, rng, depth=0):
    os.mkdir(folder)
    for name in NAMES:
        path, choice = os.path.join(folder, name), rng.random()
        if choice < 0.55 - 0.2 * depth:
            populate(path, rng, depth + 1)
        elif choice < 0.8:
            write(path, "w", f"real {name} {depth}")
        elif choice < 0.9:
            os.symlink("/".join(rng.choices(NAMES, k=rng.randint(1, 2))), path)


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def read(path):
    with open(path) as file:
        return file.read()


def facts(status):
    return oct(status.st_mode) if not stat.S_ISDIR(status.st_mode) else "folder", stat.S_ISREG(
        status.st_mode
    ) and status.st_size


def from_inside(path, function):
    home = os.getcwd()
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), home), function()
    finally:
        os.chdir(home)


def through_descriptor(path, function):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return function(descriptor)
    finally:
        os.close(descriptor)


def tree(path):
    entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    return {
        entry.name: os.readlink(entry) if entry.is_symlink() else tree(entry) if entry.is_dir() else read(entry)
        for entry in entries
    }


CALLS = {
    "write": lambda path, _: write(path, "w", path),
    "append": lambda path, _: write(path, "a", "+"),
    "update": lambda path, _: write(path, "r+", "#"),
    "create": lambda path, _: write(path, "x", "new"),
    "read": lambda path, _: read(path),
    "truncate": lambda path, _: os.truncate(path, 2),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path + "/", exist_ok=True),
    "rmdir": lambda path, _: os.rmdir(path),
    "unlink": lambda path, _: os.unlink(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": os.rename,
    "replace": os.replace,
    "copy": lambda path, other: shutil.copy2(path, other),
    "symlink": lambda path, other: os.symlink(other, path),
    "link": lambda path, other: os.link(path, other),
    "readlink": lambda path, _: os.readlink(path),
    "stat": lambda path, _: facts(os.stat(path)),
    "lstat": lambda path, _: facts(os.lstat(path)),
    "parent": lambda path, _: sorted(os.listdir(path + "/..")),
    "list": lambda path, _: sorted(os.listdir(path)),
    "access": lambda path, _: os.access(path, os.X_OK),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "fchmod": lambda path, _: through_descriptor(path, lambda descriptor: os.fchmod(descriptor, 0o700)),
    "utime": lambda path, _: os.path.isfile(path) and (os.utime(path, (5, 7)), os.path.getmtime(path)),
    "write-inside": lambda path, other: from_inside(path, lambda: write(other, "a", "inside")),
    "list-inside": lambda path, _: from_inside(path, lambda: tree(".")),
    "mkdir-at": lambda path, other: through_descriptor(path, lambda descriptor: os.mkdir(other, dir_fd=descriptor)),
}


def main(count, left_out):
    for folder in sorted(filter(os.path.isdir, os.listdir())):
        rng = random.Random(folder)
        os.chdir(folder)
        for _ in range(count):
            name = rng.choice([name for name in CALLS if name not in left_out])
            paths = ["/".join(rng.choices(NAMES, k=rng.choice((1, 1, 2, 2, 3)))) for _ in range(2)]
            try:
                result = CALLS[name](*paths)
            except OSError as error:
                result = errno.errorcode.get(error.errno)
            print(folder, name, *paths, result)
        print(folder, tree("."))
        os.chdir("..")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
