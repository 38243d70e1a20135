import pytest

import refshard as rs


def test_the_first_match_wins_and_missing_dims_are_replicated():
    rules = rs.PlacementRules(rs.Mesh((2, 2)), ["Shard(dim=0),Shard(dim=1)", "a.*=S(1)[1],S(1)[0]", "a.b = R,R"])
    found = [str(rules.layout(key, shape)) for key, shape in [("a.b", (4, 4)), ("a.b", (4,)), ("c", (4,)), ("c", ())]]
    assert found == ["S(1)[1],S(1)[0]", "R,R", "S(0),R", "R,R"]


def test_mistakes_are_refused_before_any_key_is_seen():
    with pytest.raises(rs.InputError, match="1 placement"):
        rs.PlacementRules(rs.Mesh((2, 2)), "*.w=S(0)")
    with pytest.raises(rs.InputError, match="all apply to every key"):
        rs.PlacementRules(rs.Mesh(2), ["S(0)", "R"])


def test_a_list_of_placements_applies_to_every_key():
    rules = rs.PlacementRules(rs.Mesh((2, 2)), [rs.Shard(1), rs.Replicate()])
    assert str(rules.layout("a", (4, 4))) == "S(1),R"
    with pytest.raises(rs.InputError, match="not a placement"):
        rs.PlacementRules(rs.Mesh(2), None)


def test_a_pattern_hidden_by_an_earlier_one_is_refused():
    keys, narrow_first = ["a.wq.weight", "a.wo.weight"], ["*.wo.weight=S(1)", "*.weight=S(0)"]
    rs.PlacementRules(rs.Mesh(2), narrow_first).check_patterns_match(keys)
    with pytest.raises(rs.InputError, match=r"'\*\.wo\.weight' never applies"):
        rs.PlacementRules(rs.Mesh(2), narrow_first[::-1]).check_patterns_match(keys)
