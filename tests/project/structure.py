"""Rules that keep the tree and its manual in step."""

import re
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]

# A directory may include itself and those in later rows.
LAYERS = [
    ["preload"],
    ["core/process"],
    ["core/stream", "core/native", "core/datagram"],
    ["core/rc", "core/ud", "core/shm"],
    ["core/verbs"],
    ["core/socket"],
    ["core/os"],
    ["config"],
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row}
# These include nothing of ours.
LEAVES = {"core/os/sys.hpp", "rspreload.h", "include/rspreload.h"}


def read(path):
    return (SOURCE / path).read_text()


def layer_of(path):
    return next((name for name in DEPTH if path.startswith(name + "/")), None)


def includes_of(path):
    return re.findall(r'(?m)^#include "(.*)"', read(path))


class Structure(unittest.TestCase):
    def test_includes_point_one_way(self):
        files = [str(path.relative_to(SOURCE)) for top in ("config", "core", "preload")
                 for path in (SOURCE / top).rglob("*.[ch]pp")]
        self.assertGreater(len(files), 20)
        wrong = []
        for file in files:
            own = layer_of(file)
            self.assertIsNotNone(own, f"{file} is in no layer")
            for included in set(includes_of(file)) - LEAVES:
                other = layer_of(included)
                if other != own and (other is None or DEPTH[other] <= DEPTH[own]):
                    wrong.append(f"{file} includes {included}")
        self.assertEqual(wrong, [])
        self.assertEqual(includes_of("core/os/sys.hpp"), [])

    def test_troubleshooting_has_exactly_the_reasons(self):
        reasons = set(re.findall(r"\bX\((\w+),", read("core/os/reason.hpp"))) - {"none"}
        reasons |= set(re.findall(r"constexpr os::ReasonWords (\w+)", read("tools/stat/rows.cpp")))
        documented = set(re.findall(r"(?m)^\| `(\w+)` \|", read("docs/troubleshooting.md")))
        self.assertEqual(documented, reasons)

    def test_every_setting_is_documented(self):
        code = read("config/settings.cpp")
        names = set(re.findall(r'"(RS_[A-Z_]+|RDMAV_\w+)"', code))
        names |= set(re.findall(r'\{"(\w+)", .*store<', code))
        self.assertGreater(len(names), 15)
        for page in ("docs/configuration.md", "man/librspreload.7"):
            self.assertEqual(names - set(re.findall(r"\w+", read(page))), set(), page)

    def test_links_between_pages_lead_somewhere(self):
        broken = [f"{page.name}: {target}"
                  for page in [*SOURCE.glob("*.md"), *SOURCE.glob("docs/*.md")]
                  for target in re.findall(r"\]\((?!\w+:)([^)#]+)", page.read_text())
                  if not (page.parent / target).exists()]
        self.assertEqual(broken, [])

    def test_the_package_has_the_projects_version(self):
        version = re.search(r"\bversion: '(.*?)'", read("meson.build"))[1]
        self.assertTrue(read("debian/changelog").startswith(f"rspreload ({version})"))


if __name__ == "__main__":
    unittest.main()
