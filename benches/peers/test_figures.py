"""The file of figures, and what is made from it."""

import dataclasses
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

import figures
import plot

SAMPLE = Path(__file__).with_name("sample.jsonl")


class Figures(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "figures.jsonl")

    def test_the_sample_gives_its_table(self) -> None:
        rows = figures.table(figures.load(SAMPLE)).splitlines()
        self.assertEqual(rows[0], "| work | 64 B | 1 MiB | mean |")
        self.assertEqual(rows[2], "| allreduce, 2 ranks, shared memory | 4.00 | 1.00 | **2.00** |")
        self.assertEqual(rows[3], "| barrier, 2 ranks, TCP |  |  | **0.50** |")

    def test_a_new_cell_replaces_the_one_for_the_same_work(self) -> None:
        cells = figures.load(SAMPLE)
        newer = dataclasses.replace(cells[0], ratio=9.0)
        figures.save(self.path, [*cells, newer])
        self.assertEqual(figures.load(self.path), [newer, *cells[1:]])

    def test_the_plot_has_a_line_for_each_side_and_the_faster_lies_lower(self) -> None:
        figures.save(self.path, figures.load(SAMPLE))
        lines = ElementTree.parse(self.path.with_suffix(".svg")).findall(".//{*}polyline")
        heights = {line.attrib["stroke"]: float(line.attrib["points"].split()[0].split(",")[1]) for line in lines}
        self.assertEqual(len(lines), 2)
        self.assertGreater(heights[plot.COLOURS["ours"]], heights[plot.COLOURS["openmpi"]])

    def test_another_version_a_cut_file_or_a_bad_figure_is_refused(self) -> None:
        text = SAMPLE.read_text()
        for bad in (text.replace('"version": 1', '"version": 2'), text[:-20], "", text.replace("0.5", "NaN")):
            self.path.write_text(bad)
            with self.assertRaisesRegex(SystemExit, "cannot read figures from .*figures.jsonl"):
                figures.load(self.path)

    def test_labels_pick_their_unit(self) -> None:
        self.assertEqual([plot.time_label(us) for us in (0.1, 1, 1e4, 1e6)], ["100 ns", "1 µs", "10 ms", "1 s"])
        self.assertEqual([plot.size_label(size) for size in (1023, 1536, 1 << 27)], ["1023 B", "1.5 KiB", "128 MiB"])
