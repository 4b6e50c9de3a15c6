"""Map column names to brain structures, grouped as in Table 2 of the brain-Shapley paper.

The naming conventions (FreeSurfer, ENIGMA, UK Biobank, and their R-sanitized forms) differ in separators,
case, prefixes and suffixes, but use the same region names. Each column name is therefore tokenized and
searched for a sequence of complete tokens that matches a region name.
"""

import re
from collections import Counter
from collections.abc import Iterable

from shapward.errors import OptionError
from shapward.groups.destrieux_regions import DESTRIEUX_PARCELS_BY_LOBE
from shapward.tables.id_columns import is_freesurfer_header

REGIONS_BY_LOBE = {
    "Frontal Lobe": "caudalmiddlefrontal lateralorbitofrontal medialorbitofrontal parsopercularis "
    "parsorbitalis parstriangularis precentral rostralmiddlefrontal superiorfrontal frontalpole",
    # "entorhil" and "supramargil" occur in many ENIGMA tables, from which every substring "na" was removed.
    "Temporal Lobe": "entorhinal entorhil fusiform inferiortemporal middletemporal superiortemporal "
    "transversetemporal bankssts temporalpole",
    "Occipital Lobe": "cuneus lateraloccipital lingual pericalcarine",
    "Parietal Lobe": "inferiorparietal paracentral postcentral superiorparietal supramarginal supramargil "
    "precuneus",
    "Limbic Cortex": "caudalanteriorcingulate isthmuscingulate posteriorcingulate rostralanteriorcingulate "
    "cingulate parahippocampal insula insularcortex",
}
REGIONS_BY_STRUCTURE = {
    "Ventricle": "lateralventricle latvent inflatvent inferiorlateralventricle 3rdventricle 4thventricle "
    "5thventricle thirdventricle fourthventricle fifthventricle ventricles lateralventricles",
    "Corpus Callosum": "ccanterior ccmidanterior cccentral ccmidposterior ccposterior corpuscallosum",
    "Caudate": "caudate",
    "Hippocampus": "hippocampus",
    "Pallidum": "pallidum globuspallidus",
    "Putamen": "putamen",
    "Thalamus": "thalamus thalamusproper",
    "Amygdala": "amygdala",
    "Accumbens": "accumbens",
    "Cerebellum": "cerebellum cerebellumcortex cerebellumwhitematter",
    "Cerebral White Matter": "",
}
_GROUP_BY_LATERALIZED_REGION = {
    "caud": "Caudate",
    "hippo": "Hippocampus",
    "pal": "Pallidum",
    "put": "Putamen",
    "thal": "Thalamus",
    "amyg": "Amygdala",
    "accumb": "Accumbens",
    "cerebralwhitematter": "Cerebral White Matter",
    "corticalwhitematter": "Cerebral White Matter",
}
"""Regions that match only together with a hemisphere. Without one, the white matter column is the sum of two
other columns, and the abbreviations are ambiguous (`thal` is also a cardiac test)."""

_GROUP_BY_REGION = {
    region: group
    for group, regions in (REGIONS_BY_LOBE | REGIONS_BY_STRUCTURE).items()
    for region in regions.split()
} | _GROUP_BY_LATERALIZED_REGION

_HEMISPHERE_ALTERNATION = "left|right|lh|rh|l|r"
_MEASURE_ALTERNATION = "volume|vol|area|thickness|thickavg|surfavg|intensity"
_TOKEN_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_REGION_ALTERNATION = "|".join(
    " ?".join(region) for region in sorted(_GROUP_BY_REGION, key=len, reverse=True)
)
_REGION_PATTERN = re.compile(
    rf"\b(?P<side>{_HEMISPHERE_ALTERNATION})?(?P<region>{_REGION_ALTERNATION})(?:{_MEASURE_ALTERNATION})*\b"
)
_HEMISPHERE_PATTERN = re.compile(rf"\b(?:{_HEMISPHERE_ALTERNATION})\b")
_EXCLUSION_PATTERN = re.compile(r"^wm (?:lh|rh)\b|\b(?:cingulum|choroid|hypointensities|not vent)")
"""Matches names that contain a region but measure its underlying white matter, a tract or a composite."""
_DESTRIEUX_PATTERNS_BY_LOBE = {
    # FreeSurfer 5 writes "&" as "_and_", and R writes it as ".".
    lobe: re.compile(
        r"\b(?:{})\b".format(
            "|".join(
                re.sub("[_-]", " ?", parcel).replace("&", " ?(?:and ?)?")
                for parcel in parcels.lower().split()
            )
        )
    )
    for lobe, parcels in DESTRIEUX_PARCELS_BY_LOBE.items()
}

_BRAIN_HEMISPHERE_PATTERN = re.compile(r"\b(?:lh|rh|hemisphere)\b")
_MEASURE_PATTERN = re.compile(
    rf"\b(?:{_MEASURE_ALTERNATION}|thicknessstd|meancurv|gauscurv|foldind|curvind)\b"
)
_ATLAS_MEASURE_PATTERN = re.compile(r"\b(?:thickavg|surfavg|roi)\b")
_NON_REGIONAL_PATTERN = re.compile(
    r"\b(?:mean ?thickness|global ?mean|white ?surf|total|cortex ?vol|ventral ?dc|vessel|holes|unsegmented|"
    r"unknown|medial ?wall|num ?vert)|^(?:volume of|vol|aseg \w+ volume) cortex\b|\bcerebral ?cortex"
)
"""Matches the lateralized measures that belong to no brain group by design."""


def brain_groups(columns: Iterable[str], scheme: str = "brain-16") -> dict[str, list[str]]:
    """Group the names in `columns` by brain structure.

    Parameters
    ----------
    columns
        Names in the FreeSurfer 5 to 7, ENIGMA or UK Biobank conventions, including their R-sanitized forms.
        Cortical regions are those of the Desikan-Killiany, DKT and Destrieux atlases.
    scheme
        `brain-16`, or `brain-12`, which merges the four lobes and the limbic cortex into `Cortex`.

    Returns
    -------
    The non-empty groups, in the paper's order. Compound measures, the brain stem, the ventral
    diencephalon, extracerebral structures and all other columns are unassigned.

    Examples
    --------
    >>> brain_groups(["age", "Lthal", "lh_cuneus_area", "eTIV"])
    {'Occipital Lobe': ['lh_cuneus_area'], 'Thalamus': ['Lthal']}
    """
    if scheme not in ("brain-16", "brain-12"):
        raise OptionError(f"scheme must be 'brain-16' or 'brain-12', got {scheme!r}.")
    groups: dict[str, list[str]] = {name: [] for name in ("Cortex", *REGIONS_BY_LOBE, *REGIONS_BY_STRUCTURE)}
    for column in columns:
        if group := _find_group(str(column)):
            groups["Cortex" if scheme == "brain-12" and group in REGIONS_BY_LOBE else group].append(column)
    return {name: members for name, members in groups.items() if members}


def find_unassigned_regional_columns(columns: Iterable[str]) -> list[str]:
    """Return the `columns` that are named like a measure of a brain region, but belong to no brain group."""
    tokenized_names = {column: _tokenize_name(column) for column in columns}
    name_counts = Counter(_HEMISPHERE_PATTERN.sub("", name) for name in set(tokenized_names.values()))

    def is_regional(name: str) -> bool:
        is_bilateral = name_counts[_HEMISPHERE_PATTERN.sub("", name)] > 1
        has_measure = bool(_MEASURE_PATTERN.search(name))
        # A hemisphere token alone is ambiguous: LH is also a hormone, Rh a blood group and L a litre.
        if _BRAIN_HEMISPHERE_PATTERN.search(name):
            return has_measure or is_bilateral
        return bool(_HEMISPHERE_PATTERN.search(name)) and (
            bool(_ATLAS_MEASURE_PATTERN.search(name)) or (has_measure and is_bilateral)
        )

    return [
        column
        for column, name in tokenized_names.items()
        if is_regional(name)
        and not is_freesurfer_header(column)
        and _MEASURE_PATTERN.sub("", _HEMISPHERE_PATTERN.sub("", name)).strip() not in ("", "surf")
        and not (_find_group(column) or _EXCLUSION_PATTERN.search(name) or _NON_REGIONAL_PATTERN.search(name))
    ]


def _tokenize_name(column_name: str) -> str:
    return " ".join(_TOKEN_PATTERN.findall(column_name)).lower()


def _find_group(column_name: str) -> str | None:
    tokenized_name = _tokenize_name(column_name)
    if _EXCLUSION_PATTERN.search(tokenized_name):
        return None
    for lobe, pattern in _DESTRIEUX_PATTERNS_BY_LOBE.items():
        if pattern.search(tokenized_name):
            return lobe
    for match in _REGION_PATTERN.finditer(tokenized_name):
        region = match["region"].replace(" ", "")
        if (
            region not in _GROUP_BY_LATERALIZED_REGION
            or match["side"]
            or _HEMISPHERE_PATTERN.search(tokenized_name)
        ):
            return _GROUP_BY_REGION[region]
    return None
