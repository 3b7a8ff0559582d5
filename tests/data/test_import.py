import csv
import gzip
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.importing import publishing
from support.dicom import DATE, PRIVATE, Scanned, box, edit, ramp
from support.models import read
from support.workspace import call

LIVER, TUMOUR, SPLEEN = ((1, 9), (2, 14), (2, 16)), ((3, 6), (5, 9), (5, 9)), ((2, 8), (16, 22), (4, 12))
HEADER = "case,patient,image:CT,image:PET,mask:liver,mask:tumour"


def body(seed):
    return lambda points: ramp(points) - 700 + np.random.default_rng(seed).normal(0, 20, points.shape[:3])


@pytest.fixture
def arrivals(empty_workspace, tmp_path):
    """Four scans of three patients. Returns the table's lines."""
    for n in range(4):
        folder, tags = tmp_path / f"in/{n}", {"frame": f"1.2.{n}", "PatientID": f"ID4711{min(n, 2)}"}
        ct = Scanned(folder / "ct", body=body(n), **tags).write()
        Scanned(folder / "pet", "PT", shape=(8, 10, 10), spacing=(4, 4, 4), **tags).write()
        ct.write_structure_set(folder / "rs.dcm", Liver=[LIVER], GTV_1=[TUMOUR], Spleen=[SPLEEN])
    return [HEADER, *(f"c{n},p{min(n, 2)},{n}/ct,{n}/pet,{n}/rs.dcm,{n}/rs.dcm" for n in range(4))]


@pytest.fixture
def run(empty_workspace, tmp_path):
    def run(lines, *options, dataset=1, encoding="utf-8"):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in/table.csv").write_text("\n".join(lines), encoding=encoding)
        return call("nnunet-ext", "import", tmp_path / "in/table.csv", "-d", dataset, "--name", "Phantoms", *options)

    return run


GTV = "--structure", "tumour=GTV.*"


def description(workspace):
    return json.loads((workspace.raw / "dataset.json").read_text())


def contents(folder, pattern="[!.]*/*"):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def write_volume(path, voxels, origin=(5, 6, 7), spacing=(1, 1, 2)):
    image = sitk.GetImageFromArray(voxels)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetMetaData("descrip", PRIVATE["PatientName"])
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(image, path)


@pytest.fixture
def volumes(tmp_path):
    """Writes an image for each row and a file for each array, and returns the table's lines."""

    def volumes(columns, *rows):
        lines = [f"case,image:MR,{columns}"]
        for n, arrays in enumerate(rows):
            write_volume(tmp_path / f"in/scan {n}.nrrd", np.random.default_rng(n).normal(size=(10, 24, 20)))
            for m, array in enumerate(arrays):
                write_volume(tmp_path / f"in/{n}_{m}.nii.gz", np.asarray(array, np.uint8))
            lines.append(f"c{n},scan {n}.nrrd," + ",".join(f"{n}_{m}.nii.gz" for m in range(len(arrays))))
        return lines

    return volumes


def test_a_table_of_dicom_gives_a_dataset_that_trains_by_patient_and_names_nobody(
    empty_workspace, arrivals, run, tmp_path
):
    workspace, sources = empty_workspace, contents(tmp_path / "in", "**/*.dcm")
    output = run(arrivals, *GTV)
    assert description(workspace)["labels"] == {"background": 0, "liver": [1, 2], "tumour": [2]}
    assert description(workspace)["regions_class_order"] == [1, 2]
    np.testing.assert_array_equal(read(workspace.raw / "labelsTr/c1.nii.gz"), 1 * box(LIVER) + box(TUMOUR))
    assert "4 cases checked, 0 errors" in call("nnunet-ext", "check", "-d", 1)
    split = json.loads((workspace.preprocessed / "splits_final.json").read_text())
    assert sorted(fold["val"] for fold in split) == [["c0"], ["c1"], ["c2", "c3"]]
    assert contents(tmp_path / "in", "**/*.dcm") == sources
    files = contents(workspace.root, "**/*")
    written = output.encode() + b"".join(gzip.decompress(v) if k.suffix == ".gz" else v for k, v in files.items())
    assert not [text for text in (*PRIVATE.values(), DATE, str(tmp_path / "in")) if text.encode() in written]
    # As on a cluster, to which only the raw data was copied.
    shutil.rmtree(workspace.preprocessed)
    workspace.preprocess("3d_fullres")
    with pytest.raises(InputError, match="3 patients, too few for 5 folds"):
        workspace.trainer("nnUNetTrainerExt").do_split()
    assert "2 validation (1 patients)" in call("nnunet-ext", "split", "-d", 1, "--folds", 3)


def test_a_table_gives_the_same_dataset_however_it_was_saved(empty_workspace, arrivals, run):
    run(arrivals[:3], *GTV)
    titles = " Case ;PATIENT;Image: CT;IMAGE:PET;Mask:liver;mask : tumour;note"
    rows = [line.replace(",", " ;").replace("/", "\\") + ";ü" for line in arrivals[1:3]]
    run(["My study;;", "", titles, rows[0], ";;;;;", rows[1], ""], *GTV, dataset=2, encoding="utf-16")
    other = empty_workspace.raw.with_name("Dataset002_Phantoms")
    for pattern in ("[!.]*/*", "*.*"):
        assert contents(other, pattern) == contents(empty_workspace.raw, pattern)


def test_each_bad_row_is_named_and_a_second_run_adds_only_what_is_new(empty_workspace, arrivals, run, tmp_path, capsys):
    lost = sorted((tmp_path / "in/1/ct").iterdir())[0]
    kept = lost.read_bytes()
    lost.write_bytes(kept[:1200])
    bad = [*arrivals[:3], arrivals[3].removesuffix("2/rs.dcm"), arrivals[4].replace("3/pet", "2/pet"), "c4,p4,x,y,z,z"]
    with pytest.raises(InputError, match="Not imported: c1, c2, c3, c4"):
        run(bad, *GTV)
    told = dict(line.split(" failed: ") for line in capsys.readouterr().err.splitlines())
    causes = {"c1": "cut short", "c2": "learnt as background", "c3": "frame of reference", "c4": "no such file"}
    assert {case: told[case] for case, cause in causes.items() if cause not in told[case]} == {}
    first = {path: path.stat().st_mtime_ns for path in empty_workspace.raw.glob("*Tr/*")}
    assert (len(first), description(empty_workspace)["numTraining"]) == (3, 1)
    lost.write_bytes(kept)
    assert "has 4 cases, 3 of them new" in run([*arrivals[:3], bad[3] + "None", arrivals[4]], *GTV)
    assert {path: path.stat().st_mtime_ns for path in first} == first
    np.testing.assert_array_equal(read(empty_workspace.raw / "labelsTr/c2.nii.gz"), box(LIVER))


def test_an_import_that_is_stopped_at_any_file_ends_as_one_left_alone(empty_workspace, volumes, run, monkeypatch):
    lines, publish = volumes("labels", [box(LIVER)], [2 * box(SPLEEN)]), publishing.publish
    run(lines, dataset=2)
    for survived in range(4):
        left = iter(range(survived))
        with monkeypatch.context() as stopping, pytest.raises(ZeroDivisionError):
            stopping.setattr(
                publishing, "publish", lambda *paths, left=left: 1 / 0 if next(left, None) is None else publish(*paths)
            )
            run(lines)
        assert not (empty_workspace.raw / "dataset.json").exists()
        run(lines)
        assert contents(empty_workspace.raw) == contents(empty_workspace.raw.with_name("Dataset002_Phantoms"))
        shutil.rmtree(empty_workspace.raw)


def test_changed_sources_are_taken_in_and_edits_in_the_dataset_are_never_lost(empty_workspace, volumes, run):
    label = empty_workspace.raw / "labelsTr/c0.nii.gz"
    run(volumes("labels", [5 * box(LIVER)]))
    assert description(empty_workspace)["labels"] == {"background": 0, "label_5": 1}
    output = run(volumes("labels", [5 * box(LIVER)], [2 * box(SPLEEN)]))
    assert "labels in dataset.json have changed" in output
    np.testing.assert_array_equal(read(label), 2 * box(LIVER))
    run(volumes("labels", [5 * box(TUMOUR)], [2 * box(SPLEEN)]))
    np.testing.assert_array_equal(read(label), 2 * box(TUMOUR))
    write_volume(label, box(SPLEEN).astype(np.uint8))
    assert "0 of them new" in run(volumes("labels", [5 * box(TUMOUR)], [2 * box(SPLEEN)]))
    with pytest.raises(InputError, match=r"c0\.nii\.gz was edited"):
        run(volumes("labels", [5 * box(LIVER)], [2 * box(SPLEEN)]))
    np.testing.assert_array_equal(read(label), box(SPLEEN))


def test_values_of_a_label_map_can_be_named_joined_and_left_out(empty_workspace, volumes, run):
    labels = np.where(box(TUMOUR), 11, 1 * box(LIVER)) + 7 * box(SPLEEN)
    run(volumes("labels", [labels], [box(LIVER)]), "--structure", "spleen=7", "--structure", "liver=1")
    assert description(empty_workspace)["labels"] == {"background": 0, "spleen": 1, "liver": 2}
    np.testing.assert_array_equal(read(empty_workspace.raw / "labelsTr/c0.nii.gz"), (labels == 7) + 2 * (labels == 1))


def test_a_slight_overlap_is_named_and_a_large_one_refused(empty_workspace, volumes, run, capsys):
    touching, across = box(((2, 8), (13, 24), (4, 12))), box(((2, 8), (9, 19), (4, 12)))
    with pytest.raises(InputError, match="Not imported: c1") as error:
        run(volumes("mask:liver,mask:spleen", [255 * box(LIVER), touching], [box(LIVER), across]))
    assert "spleen overlaps liver slightly, and gets those voxels: c0" in error.value.output
    assert "c1 failed: spleen and liver overlap by 50%" in capsys.readouterr().err
    np.testing.assert_array_equal(read(empty_workspace.raw / "labelsTr/c0.nii.gz"), np.where(touching, 2, box(LIVER)))


@pytest.mark.parametrize(
    ("voxels", "origin", "cause"),
    [
        (box(LIVER), (0, 0, 0), "a header seems to be lost"),
        (box(LIVER)[1:], (500, 0, 0), "covers no voxel"),
        (0.5 * box(LIVER), (5, 6, 7), "no mask"),
        (box(LIVER) + 2 * box(SPLEEN), (5, 6, 7), "liver is not among its structures (1, 2)"),
    ],
)
def test_a_mask_that_cannot_be_right_is_refused(empty_workspace, volumes, run, tmp_path, capsys, voxels, origin, cause):
    lines = volumes("mask:liver", [box(LIVER)])
    write_volume(tmp_path / "in/0_0.nii.gz", voxels.astype(np.float32), origin)
    with pytest.raises(InputError, match="Not imported: c0"):
        run(lines)
    assert cause in capsys.readouterr().err
    assert not empty_workspace.raw.exists()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["case,image,labels", "a,b,c"], "no header row"),
        (["case,image:CT", "a,b"], "needs either a column labels"),
        (["case,image:CT,labels", "../a,b,c"], "cannot name a file"),
        (["case,image:CT,labels", "007,b,c", "7,d,e"], "on lines 2 and 3"),
        (["case,image:CT,image:ct,labels", "a,b,c,d"], "two columns named"),
        (["case,image:CT,labels", "a,b,1,c"], "more cells than the header"),
    ],
)
def test_a_wrong_table_is_refused(run, lines, cause):
    with pytest.raises(InputError, match=cause):
        run(lines)


def test_structures_that_are_the_same_are_refused_and_leave_the_id_free(empty_workspace, volumes, run):
    with pytest.raises(InputError, match="the same voxels in every case"):
        run(volumes("mask:a,mask:b", [box(LIVER)] * 2))
    assert not empty_workspace.raw.exists()


def test_too_few_cases_for_the_default_split_are_an_error_that_names_the_fix(empty_workspace, volumes, run):
    run(volumes("labels", [box(LIVER)], [box(TUMOUR)]))
    empty_workspace.preprocess("3d_fullres")
    with pytest.raises(InputError, match=r"2 cases, too few for 5 folds.*--folds 2"):
        empty_workspace.trainer("nnUNetTrainerExt").do_split()


def test_a_dataset_from_elsewhere_is_left_alone(empty_workspace, volumes, run):
    empty_workspace.raw.mkdir(parents=True)
    with pytest.raises(InputError, match="ID 1 is taken"):
        run(volumes("labels", [box(LIVER)]))


def test_a_draft_has_numbers_for_people_and_can_be_imported(empty_workspace, arrivals, tmp_path):
    for n in range(4):
        edit(tmp_path / f"in/{n}/rs.dcm", PatientID=f"ID4711{min(n, 2)}")
    draft = tmp_path / "tables/draft.csv"
    call("nnunet-ext", "import", tmp_path / "in", "-o", draft)
    rows = list(csv.DictReader(draft.read_text().splitlines()))
    assert [row["patient"] for row in rows] == ["1", "2", "3", "3"]
    assert (rows[0]["case"], rows[0]["image:PET"], rows[0]["mask:GTV_1"]) == (
        "case_0001",
        "./../in/0/pet",
        "./../in/0/rs.dcm",
    )
    with pytest.raises(InputError, match="may have your edits"):
        call("nnunet-ext", "import", tmp_path / "in", "-o", draft)
    call("nnunet-ext", "import", draft, "-d", 1, "--name", "Phantoms")
    assert description(empty_workspace)["labels"] == {"background": 0, "Liver": [1, 2], "Spleen": [3], "GTV_1": [1]}
