"""Do what CONTRIBUTING.md tells a plugin's author, in an empty folder. It installs packages into this environment."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    guide = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Working on robench")[0]
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch, "work")
        work.mkdir()
        board = shutil.copytree(ROOT / "leaderboards", Path(scratch, "robench", "leaderboards")) / "demo"
        for language, code in re.findall(r"```(bash|python)\n(.*?)```", guide, re.DOTALL):
            if language == "bash":
                subprocess.run(["bash", "-euxc", code], cwd=work, check=True)
            else:  # its first line names its file
                (work / code.partition("\n")[0].removeprefix("# ")).write_text(code, "utf-8")
                assert len(code.splitlines()) < 40

        # The new rows stand in the board's own first table, and the trained one is far above the undefended 28%.
        table = (board / "README.md").read_text("utf-8").split("\n- ")[0]
        rows = {line.split()[1]: line.split("|")[2:] for line in table.splitlines() if line.startswith("| ")}
        assert rows.keys() >= {"smooth", "anchor", "maxexp"}, table
        assert float(re.findall(r"[\d.]+", rows["anchor"][1])[0]) > 45, table
        assert "momentum" in (work / "table.tex").read_text("utf-8")


if __name__ == "__main__":
    main()
