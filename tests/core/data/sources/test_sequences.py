import pytest

from slicewise_core.data.sources.sequences import SEQUENCES, in_usual_order, sequence_named

SPELLINGS = {
    "t1": "T1w|t1n|sub-01_T1w.nii.gz|MPRAGE|sT1W_3D_TFE|Ax T1 FLAIR|T1 pre-contrast|MP-RAGE",
    "t1ce": "t1c|T1Gd|T1wCE|sub-01_ce-gad_T1w|AX T1 POST|t1_mprage_tra+C|Ax T1 C+|t1_se_tra_KM",
    "t2": "T2w|t2_tse_tra|Ax T2 PROPELLER|IXI002-Guys-0828-T2.nii.gz|AX T2 POST",
    "flair": "FLAIR|t2f|Ax T2 FLAIR|t2_tirm_tra_dark-fluid|3D_FLAIR +C",
    "dwi": "dwi|ep2d_diff_3scan_trace_TRACEW|Ax DTI",
    "adc": "ep2d_diff_3scan_trace_ADC|dADC|Apparent Diffusion Coefficient (mm2/s)",
    "pd": "PDw|chris_PD",
    "swi": "t2_swi_tra|SWAN",
    "t2star": "T2starw|Ax T2* GRE",
    "": "localizer|pd+t2_tse|patient1|update|mask|t10|",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    texts = SPELLINGS[name].split("|")
    assert {text: sequence_named(text) for text in texts} == dict.fromkeys(texts, name)


def test_canonical_names_stay_and_sort_first():
    assert tuple(map(sequence_named, SEQUENCES)) == SEQUENCES
    assert in_usual_order({"cbv", "flair", "t1ce", "t1"}) == ["t1", "t1ce", "flair", "cbv"]
