import pandas as pd
import pytest
from simulated_trials import simulate_crowd

from dissonance.errors import DissonanceError
from dissonance.lenses.judgments.read import read_trial_files
from dissonance.lenses.judgments.read.formats import strip_prefix

PUBLISHED = "subj,Session,trial,rt,object_response,category,condition,imagename\n"
TIDY = "observer,item,response,truth"


@pytest.fixture
def write(tmp_path):
    def to(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return to


@pytest.mark.parametrize(
    ("name", "item"),
    [
        ("0001_edg_s01_0_oven_00_oven10.png", "oven10.png"),
        ("0002_cl_dnn_cr_bear_40_n02134084_5274.png", "n02134084_5274.png"),
        ("0002_s01_n02134084_5274.png", "n02134084_5274.png"),
        ("0003_x_s01_0_cat_00_my_cat_1.png", "my_cat_1.png"),
        ("1111_cc_hum_1_my_cat.png", "my_cat.png"),
        ("my_cat_1.png", "my_cat_1.png"),
    ],
)
def test_the_trials_prefix_is_not_part_of_the_item(name, item):
    assert strip_prefix(name) == item


def test_model_vs_human_files(write, tmp_path):
    write(
        "noise_subject-01_session_1.csv",
        PUBLISHED + "subject-01,1,1,0.8,na,cat,0.00,0001_n_s01_0.00_cat_00_c1.png",
    )
    write("noise_my-net_session-1.csv", PUBLISHED + "my_net,1,1,NaN,cat,cat,NaN,c1.png")
    write("noise_other_session-1.csv", PUBLISHED + "other,1,1,NaN,dog,cat,0.0,0001_n_dnn_0.0_cat_00_c1.png")
    write(
        "blur_subject-01_session_1.csv",
        PUBLISHED + "subject-01,1,1,0.8,dog,dog,inf,0001_b_s01_inf_dog_00_c1.png",
    )
    trials = read_trial_files([tmp_path, tmp_path / "blur_subject-01_session_1.csv"])
    assert trials[
        ["experiment", "observer", "kind", "condition", "item", "response"]
    ].to_numpy().tolist() == [
        ["blur", "subject-01", "human", "inf", "c1.png", "dog"],
        ["noise", "my_net", "model", "0.00", "c1.png", "cat"],
        ["noise", "other", "model", "0.00", "c1.png", "dog"],
        ["noise", "subject-01", "human", "0.00", "c1.png", ""],
    ]


def test_crowd_kit_with_its_truth_given_in_any_way(write):
    labels = write("labels.csv", "task,performer,label\n1,w,0\n2,w,1\n3,w,1\n4,w,1\n2,net,1")
    gold = write("gt.csv", "task,true_label\n1,1.0\n2,1.0\n3,NA")
    for options in (
        {"paths": [labels, gold]},
        {"paths": labels, "truth": gold},
        {"paths": labels, "truth": pd.Series({1: 1, 2: 1})},
    ):
        notices = []
        trials = read_trial_files(**options, machines=["net"], notify=notices.append)
        assert list(trials["response"] == trials["truth"]) == [False, True, True]
        assert list(trials["kind"]) == ["human", "human", "model"]
        assert notices == ["Tasks with no known right answer are left out: 2."]


def test_answers_are_matched_whatever_their_case_or_number_format_but_not_their_sign(write):
    rows = ["a,1,Cat,cat", "a,2,1.0,1", "a,3,-1,1", "a,4,NA,cat", "a,5,None,none", "a,6,x,X", "a,7,x,x"]
    rows += ['a,8,"1,0",1', 'a,9,"1,000",1', "a,10,cat.,cat"]
    trials = read_trial_files(write("t.csv", "\n".join([TIDY, *rows])))
    assert list(trials["response"]) == ["cat", "1", "-1", "", "none", "x", "x", "1", "1,000", "cat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TIDY}\na,1,x,x\nb,1,x,y", "more than one truth"),
        (f"{TIDY},kind\na,1,x,x,robot", "row 2: kind is 'robot'"),
        (f"{TIDY},kind\na,1,x,x,human\na,2,x,x,model", "both a human and a model"),
        (f"{TIDY}\na,1,x,", "row 2: truth is empty"),
        (TIDY, "no trials"),
        ("task,worker,label\n1,w,0", "--truth"),
        ("task,label\n1,0", "only a truth table"),
        ("item,response,truth\n1,0,0", "needs a column `observer`"),
        ("who,what\n1,0", "needs a header"),
    ],
)
def test_bad_tables_are_rejected_with_the_cause(write, text, message):
    with pytest.raises(DissonanceError, match=message):
        read_trial_files(write("t.csv", text))


def test_a_truth_applies_only_to_its_experiment(write):
    labels = write("labels.csv", "experiment,task,worker,label\nx,1,w,a\ny,1,w,a\nz,1,w,a")
    gold = write("gold.csv", "experiment,task,truth\nx,1,a\ny,1,b")
    other = write("other.csv", f"{TIDY},experiment\np,1,c,c,v")
    notices = []
    trials = read_trial_files([labels, gold, other], notify=notices.append)
    assert dict(zip(trials["experiment"], trials["truth"], strict=True)) == {"x": "a", "y": "b", "v": "c"}
    assert notices == ["Tasks with no known right answer are left out: 1."]
    assert list(read_trial_files(labels, truth=pd.Series({1: "a"}))["truth"]) == ["a"] * 3
    with pytest.raises(DissonanceError, match=r"tasks \('01'\) are not .* such as '1'"):
        read_trial_files(labels, truth=pd.Series({"01": "a"}))


def test_published_experiments_do_not_merge_without_their_file_names(write):
    rows = {code: f"subject-01,1,1,0.8,cat,cat,0,0001_{code}_s01_0_cat_00_c.png" for code in ("edg", "sif")}
    files = [write(f"{code}.csv", PUBLISHED + row) for code, row in rows.items()]
    for sources in (files, [pd.read_csv(file) for file in files]):
        with pytest.raises(DissonanceError, match=r"different experiments \(edg, sif\)"):
            read_trial_files(sources)
    named = pd.concat(pd.read_csv(file).assign(experiment=file.stem) for file in files)
    assert list(read_trial_files(named)["experiment"]) == ["edg", "sif"]


def test_a_condition_that_a_spreadsheet_respelled_is_still_one(write):
    rows = ["a,1,x,x,0.10", "b,1,x,x,0.10", "c,1,x,x,0.1", "a,2,x,x,true", "c,2,x,x,TRUE"]
    rows += ["a,3,x,x,1.1", "a,3,x,x,1.10"]
    trials = read_trial_files(write("t.csv", "\n".join([f"{TIDY},condition", *rows])))
    assert list(trials["condition"]) == ["0.10"] * 3 + ["true"] * 2 + ["1.1", "1.10"]


def test_truths_that_differ_in_case_are_merged_unless_both_are_responses(write):
    rows = [TIDY, "a,1,cat,Cat", "a,2,cat,cat", "a,3,x,X", "a,4,X,X", "a,5,x,x"]
    trials = read_trial_files(write("t.csv", "\n".join(rows)))
    assert list(trials["response"] == trials["truth"]) == [True, True, False, True, True]


def test_unread_files_in_a_directory_are_reported(tmp_path):
    for name, (_, rows) in zip(
        ("a.csv", "b.csv.gz", "c.txt"), simulate_crowd(people=3).groupby("observer"), strict=True
    ):
        rows.to_csv(tmp_path / name, index=False)
    notices = []
    assert read_trial_files(tmp_path, notify=notices.append)["observer"].nunique() == 2
    assert read_trial_files([tmp_path, tmp_path / "c.txt"], notify=notices.append)["observer"].nunique() == 3
    assert len(notices) == 1 and "not read: c.txt" in notices[0]
