import re

import numpy as np
import pandas as pd
import pytest

from shapward import OptionError, brain_groups, read_table, train
from shapward.groups.brain_regions import find_unassigned_regional_columns


def get_group(name):
    return next(iter(brain_groups([name])), "excluded")


def test_assigns_reference_names_to_expected_groups(shared_directory):
    names = pd.read_csv(shared_directory / "reference" / "region_names.csv")
    assert list(map(get_group, names.column_name)) == list(names.expected_group)


@pytest.mark.parametrize("convention", ["paper_style_name", "ukb_title", "ukb_idp", "freesurfer6_column"])
@pytest.mark.parametrize(
    "transform_name",
    [str, str.lower, str.upper, lambda name: re.sub(r"^(?=\d)", "X", re.sub(r"\W", ".", name))],
    ids=["as is", "lower", "upper", "R"],
)
def test_assigns_paper_features_in_each_naming_convention(shared_directory, convention, transform_name):
    features = pd.read_csv(shared_directory / "reference" / "paper_179_features.csv")
    assert [get_group(transform_name(name)) for name in features[convention]] == list(features.group)


@pytest.mark.parametrize(
    ("pattern", "expected_count"),
    [
        ("abide1/*aparc*.tsv", 34),
        ("abide1/aseg_table.tsv", 32),
        ("aomic_piop2/data-cortical*.tsv", 34),
        ("aomic_piop2/*measure-mean*.tsv", 30),
        ("aomic_piop2/*measure-volume*.tsv", 32),
        ("enigma/metr1*.csv", 16),
        ("enigma/metr[23]*.csv", 68),
        ("ixi/*thickness.csv", 68),
        ("abide1/Phenotypic*.csv", 0),
        ("clinical/*.csv", 0),
        ("cle-sh/*/features.csv", 0),
    ],
)
def test_counts_region_columns_in_public_datasets(shared_directory, pattern, expected_count):
    files = list((shared_directory / "data").glob(pattern))
    assert files
    for file in files:
        columns = pd.read_csv(file, sep="\t" if file.suffix == ".tsv" else ",", nrows=0).columns
        assert sum(map(len, brain_groups(columns).values())) == expected_count, file.name


@pytest.mark.parametrize(
    ("name", "expected_group"),
    [
        ("rh_temporalpole_volume", "Temporal Lobe"),
        ("ctx-lh-precuneus", "Parietal Lobe"),
        ("R_entorhil_surfavg", "Temporal Lobe"),
        ("Ramyg", "Amygdala"),
        ("Vol_CerebralWhiteMatter_rh", "Cerebral White Matter"),
        ("Left-Cerebral-White-Matter", "Cerebral White Matter"),
        ("LeftHippocampusVol", "Hippocampus"),
        ("Isthmus of the Cingulate Cortex", "Limbic Cortex"),
        ("Vol_CerebralWhiteMatter_wb", "excluded"),
        ("wm-lh-precuneus", "excluded"),
        ("Mean FA in cingulum hippocampus on FA skeleton (left)", "excluded"),
        ("VentricleChoroidVol", "excluded"),
        ("left_ventricle_ejection_fraction", "excluded"),
        ("thal", "excluded"),
        ("bilingual", "excluded"),
        ("insulation", "excluded"),
        (7, "excluded"),
    ],
)
def test_classifies_edge_case_names(name, expected_group):
    assert get_group(name) == expected_group


def test_brain_12_merges_cortical_groups():
    columns = ["Lthal", "lh_cuneus_area", "rh_insula_thickness"]
    assert brain_groups(columns, "brain-12") == {"Cortex": columns[1:], "Thalamus": ["Lthal"]}


def test_rejects_unknown_scheme():
    with pytest.raises(OptionError, match="brain-16"):
        brain_groups([], "brain-8")


@pytest.mark.parametrize(
    "transform_name",
    [
        str,
        str.lower,
        lambda name: name.replace("&", "_and_"),
        lambda name: re.sub(r"\W", ".", name),
        lambda name: f"Area of {name[3:-10].replace('&', '+').replace('_', '-')} (left hemisphere)",
    ],
    ids=["as is", "lower", "FreeSurfer 5", "R", "UK Biobank"],
)
def test_assigns_every_destrieux_parcel_to_a_lobe(shared_directory, transform_name):
    names = (shared_directory / "reference" / "destrieux_names.txt").read_text().split()
    groups = {name: get_group(transform_name(name)) for name in names}
    assert len(groups) == 148
    assert "excluded" not in groups.values()
    for keyword, expected_group in [
        ("front", "Frontal Lobe"),
        ("temporal", "Temporal Lobe"),
        ("pariet", "Parietal Lobe"),
        ("_occipital_(inf|middle|sup|ant)|calcarine", "Occipital Lobe"),
        ("cingul|insula|Parahip", "Limbic Cortex"),
    ]:
        assert {group for name, group in groups.items() if re.search(keyword, name)} == {expected_group}


def test_known_conventions_have_no_unassigned_regional_columns(shared_directory):
    headers = [pd.read_csv(shared_directory / "reference" / "region_names.csv").column_name]
    for directory in ("abide1", "aomic_piop2", "enigma", "ixi"):
        headers += [read_table(path).columns for path in (shared_directory / "data" / directory).iterdir()]
    headers.append(["LH", "Rh factor", "lung_volume_L", "left_ventricle_volume", "grip_left", "grip_right"])
    assert [name for names in headers for name in find_unassigned_regional_columns(map(str, names))] == []


@pytest.mark.parametrize(
    "unknown_names",
    [["lh_BA1_exvivo_thickness"], ["L_V1_ROI"], ["7Networks_LH_Vis_1", "7Networks_RH_Vis_1"]],
)
def test_train_rejects_brain_groups_that_drop_regional_columns(unknown_names):
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(60, 2 + len(unknown_names))),
        columns=["y", "Lthal", *unknown_names],
    )
    for groups in ("brain-16", brain_groups(table.columns)):
        with pytest.raises(OptionError, match=f"would drop .*{unknown_names[0]}"):
            train(table, "y", groups=groups)
    result = train(table, "y", groups="brain-16", exclude=unknown_names, n_estimators=2, threads=1)
    assert result.features == ["Lthal"]
