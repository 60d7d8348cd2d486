"""rsocket-run: starting programs, --stats and --check."""

import os
import re
import shutil
import signal
import unittest

from common import BUILD, LIBRARY, PAIR, RUN, SOURCE, STAT, ToolTest

IS_LOADED = ["grep", "-q", "librspreload.so", "/proc/self/maps"]


class Starting(ToolTest):
    def test_help_and_version(self):
        self.assertIn("--promote-after", self.call(RUN, "--help").stdout)
        for script in (RUN, SOURCE / "scripts/rsocket-run"):
            self.assertRegex(self.call(script, "--version").stdout, r"^rsocket-run .* \d+\.\d+")
            self.call(script, *IS_LOADED, cwd="/")

    def test_it_is_silent_and_passes_arguments_untouched(self):
        done = self.call(RUN, "printf", "[%s]", "a b", "", "*", "--via", "$x")
        self.assertEqual((done.stdout, done.stderr), ("[a b][][*][--via][$x]", ""))

    def test_exit_status(self):
        self.call(RUN, "sh", "-c", "exit 42", status=42)
        self.call(RUN, "--", "no-such-program", status=127)
        self.call(RUN, self.write("plain", "text"), status=126)
        self.call(RUN, self.directory, status=126)

    def test_the_program_takes_its_place_and_its_signals(self):
        process = self.start(RUN, "sh", "-c", "echo $$; exec sleep 100")
        self.assertEqual(int(process.line), process.pid)
        process.terminate()
        self.assertEqual(process.wait(60), -signal.SIGTERM)

    def test_mistakes_are_named(self):
        for arguments, word in [([], "no program"), (["--fast", "true"], "--fast"),
                                (["--via"], "--via"), (["--via", "tcp", "true"], "'tcp'"),
                                (["--handshake=", "true"], "--handshake"),
                                (["--promote-after", "-1", "true"], "'-1'"),
                                (["--promote-after", "9" * 20, "true"], "9" * 20),
                                (["--config-dir", "/no/such", "true"], "/no/such")]:
            with self.subTest(arguments):
                self.assertIn(word, self.call(RUN, *arguments, status=2).stderr)

    def test_flags_beat_variables(self):
        lines = self.call(RUN, "--handshake=native", "--via", "rdma", "--require", "-v", "-v",
                          "--promote-after", "7", "--config-dir", ".", "--log-file", "log", "env",
                          env={"RS_VIA": "shm"}, cwd=self.directory).stdout.splitlines()
        self.assertEqual({line for line in lines if line.startswith("RS_")}, {
            "RS_HANDSHAKE=native", "RS_VIA=rdma", "RS_REQUIRE=1", "RS_LOG=debug",
            "RS_PROMOTE_AFTER=7", f"RS_CONFIG_DIR={self.directory}/.",
            f"RS_LOG_FILE={self.directory}/log"})

    def test_it_keeps_an_existing_preload_and_adds_itself_once(self):
        done = self.call(RUN, RUN, "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
        self.assertEqual(done.stdout, f"libm.so.6:{LIBRARY}\n")

    def test_a_path_with_spaces_and_a_link_to_it(self):
        tree = self.directory / "my build"
        for part in (RUN, LIBRARY):
            (tree / part.parent.name).mkdir(parents=True)
            shutil.copy(part, tree / part.parent.name)
        (self.directory / "link").symlink_to(tree / "scripts/rsocket-run")
        self.assertEqual(self.call(self.directory / "link", *IS_LOADED).stderr, "")

    def test_a_bad_configuration_only_warns(self):
        self.write("preload_config", "* INTE * *\n")
        done = self.call(RUN, *PAIR, "connect", "exchange")
        self.assertIn("preload_config:1: unknown domain 'INTE'", done.stderr)

    def test_programs_out_of_reach_get_a_warning_and_still_run(self):
        static, go = BUILD / "tests/cli/static-program", BUILD / "tests/cli/go-program"
        script = self.write("script", f"#!{static}\n", 0o755)
        for program, words in [(static, "statically linked"), (script, "statically linked"),
                               (go, "Go program")]:
            self.assertIn(words, self.call(RUN, program, status=7).stderr)

    def test_a_setuid_program_gets_a_warning(self):
        self.need_root()
        if os.statvfs(self.directory).f_flag & os.ST_NOSUID:
            self.skipTest("the scratch directory is on a nosuid file system")
        program = shutil.copy("/bin/true", self.directory)
        os.chown(program, 65534, -1)
        os.chmod(program, 0o4755)
        self.assertIn("is setuid", self.call(RUN, program).stderr)


class Stats(ToolTest):
    def test_bytes_by_path_and_reasons(self):
        text = self.call(RUN, "--stats", *PAIR, "connect", "promote").stderr
        self.assertIn("2 of 2 sockets accelerated", text)
        self.assertRegex(text, r"shm +[\d.]+ [KM]iB")
        text = self.call(RUN, "--stats", *PAIR, "connect", "exchange=3").stderr
        self.assertIn("0 of 2 sockets accelerated", text)
        self.assertRegex(text, r"kernel +11\.7 KiB\n +2 on the kernel: .*\(below_threshold\)")

    def test_only_the_program_itself_reports_having_no_socket(self):
        text = self.call(RUN, "--stats", "bash", "-c", "/bin/true; /bin/true; exit").stderr
        self.assertRegex(text, r"\Arspreload: summary of bash\[\d+\]: no socket.*\n\Z")
        self.assertIn("(excluded)", self.call(RUN, "--stats", "--via=none", "true").stderr)

    def test_the_summary_follows_the_log_file(self):
        log = self.directory / "log"
        self.call(RUN, "--stats", "--log-file", log, "cat")
        self.assertIn("summary of cat", log.read_text())

    def test_nothing_goes_to_a_reused_descriptor(self):
        data = self.directory / "data"
        self.call(RUN, "--stats", "-vv", *PAIR, f"reuse-stderr={data}", "connect", "promote")
        self.assertEqual(data.read_bytes(), b"")


class Check(ToolTest):
    def test_a_host_with_nothing_set_is_fine(self):
        text = self.call(RUN, "--check").stdout
        self.assertRegex(text, r"shared memory +usable")
        self.assertRegex(text, r"pinned memory +\S")
        self.assertRegex(text, r"handshake +auto +\(default\)")

    def test_settings_name_their_sources(self):
        table = self.write("preload_config",
                           "# rules\nsshd * * * via=none\nca * STREAM * via=rdma require=yes\n")
        self.write("mem_default", "65536\n")
        text = self.call(RUN, "--via", "shm", "--check", "cat", env={"RS_SQ_SIZE": "99"}).stdout
        for line in [f"mem_default 65536 ({self.directory}/mem_default)",
                     "sqsize_default 99 (RS_SQ_SIZE)", "via shm (--via)",
                     f"require yes ({table}:3)", "TCP, TCP6, AF_IB sockets of cat",
                     f"rule ca * STREAM * via=rdma require=yes ({table}:3)",
                     "UDP, UDP6 sockets of cat\n rule none matches"]:
            self.assertIn(line, re.sub(" +", " ", text))

    def test_errors_fail_and_name_the_place(self):
        table = self.write("preload_config", "\n* * STEAM *\n")
        self.assertIn(f"error: {table}:2: unknown type 'STEAM'",
                      self.call(RUN, "--check", status=1).stdout)
        table.unlink()
        self.assertIn("error: RS_VIA: unknown lane 'ib'",
                      self.call(RUN, "--check", env={"RS_VIA": "ib"}, status=1).stdout)

    def test_warnings_have_remedies_and_do_not_fail(self):
        self.write("preload_config", "nginx * * *\n")
        text = self.call(RUN, "--check", "cat", env={"RS_REQUIER": "1", "RS_TURBO": "1"}).stdout
        for problem in [r"'RS_REQUIER' \(did you mean RS_REQUIRE\?\)", "'RS_TURBO'",
                        "no rule matches cat"]:
            self.assertRegex(text, f"warning: .*{problem}\n  remedy: ")


class Manuals(ToolTest):
    def complete(self, *words):
        tool = words[0]
        return self.call("bash", "-c", f"""
            source /usr/share/bash-completion/bash_completion
            source "{SOURCE}/tools/completion/{tool}.bash"
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE="$*" COMP_POINT=${{#COMP_LINE}}
            _{tool.replace("-", "_")} 2>/dev/null; echo "${{COMPREPLY[@]}}"
            """, "bash", *words).stdout.split()

    def test_every_option_is_in_the_manual_and_completes(self):
        for tool in (RUN, STAT):
            options = set(re.findall(r"--[a-z-]+", self.call(tool, "--help").stdout))
            self.assertEqual(set(self.complete(tool.name, "--")), options)
            page = (SOURCE / f"man/{tool.name}.1").read_text()
            self.assertEqual({"-" + name for name in re.findall(r"Fl (-[a-z-]+)", page)}, options)

    def test_values_and_programs_complete(self):
        self.assertEqual(self.complete("rsocket-run", "--handshake", "n"), ["native"])
        self.assertIn("printenv", self.complete("rsocket-run", "--via", "shm", "-v", "printe"))


if __name__ == "__main__":
    unittest.main()
