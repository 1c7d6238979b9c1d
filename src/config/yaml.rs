//! Reads YAML text into a tree of settings.

use yaml_rust2::{Yaml, YamlLoader};

use super::error::{Fault, NOT_A_SECTION};
use super::limits;
use super::path::SettingPath;
use super::tree::Node;

pub fn read(text: &str) -> Result<Node, Fault> {
    limits::check_yaml(text)?;
    let mut documents = YamlLoader::load_from_str(text)
        .map_err(|error| invalid(format!("{error}{}", hint(text))))?;
    if documents.len() > 1 {
        return Err(invalid(format!("it has {} documents, and must have one", documents.len())));
    }
    let Node::Section(section) = documents.pop().map_or(Ok(Node::empty_section()), node)? else {
        return Err(Fault::new("", NOT_A_SECTION));
    };
    // At the top level alone, a name may be a path: `shards.count: 6`.
    let mut settings = Vec::from_iter(section.into_iter().map(|(name, value)| {
        (SettingPath::parse(&name).unwrap_or_else(|| SettingPath::literal(name)), value)
    }));
    limits::check_paths(settings.iter().map(|(path, _)| path))?;
    settings.sort_by_key(|(path, _)| path.segments().len());
    let mut root = Node::empty_section();
    for (path, value) in settings {
        root.set(&path, value);
    }
    keep_paths_as_written(&mut root);
    Ok(root)
}

/// YAML reads the protobuf path `2.10` as the number 2.1. Stored layouts depend on that reading, so it
/// stays for a topic's name alone, and for a lone `source.key` while no topic is a section.
fn keep_paths_as_written(root: &mut Node) {
    let mut has_sections = false;
    if let Some(Node::List(topics)) = setting(root, "source", "topics") {
        for topic in topics.iter_mut().filter(|it| matches!(it, Node::Section(_))) {
            topic.keep_as_written();
            has_sections = true;
        }
    }
    let key =
        setting(root, "source", "key").filter(|it| has_sections || matches!(it, Node::Section(_)));
    key.into_iter().for_each(Node::keep_as_written);
    setting(root, "handler", "traceparent").into_iter().for_each(Node::keep_as_written);
}

fn setting<'a>(root: &'a mut Node, section: &str, name: &str) -> Option<&'a mut Node> {
    root.get_mut(section)?.get_mut(name)
}

fn node(yaml: Yaml) -> Result<Node, Fault> {
    Ok(match yaml {
        Yaml::Null | Yaml::BadValue | Yaml::Alias(_) => Node::Null,
        Yaml::Boolean(value) => Node::Bool(value),
        Yaml::Integer(value) => Node::Integer(value),
        Yaml::Real(text) => {
            Node::Float(text.parse().map_err(|_| invalid(".inf and .nan must be in quotes"))?, text)
        }
        Yaml::String(text) => Node::Text(text),
        Yaml::Array(items) => Node::List(items.into_iter().map(node).collect::<Result<_, _>>()?),
        Yaml::Hash(pairs) => {
            let pairs = pairs.into_iter().map(|(key, value)| Ok((name(key)?, node(value)?)));
            Node::Section(pairs.collect::<Result<_, _>>()?)
        }
    })
}

fn name(key: Yaml) -> Result<String, Fault> {
    match key {
        Yaml::String(text) | Yaml::Real(text) => Ok(text),
        Yaml::Integer(value) => Ok(value.to_string()),
        Yaml::Boolean(value) => Ok(value.to_string()),
        // The key is not quoted: in `token: {{abc}}` it is the secret.
        _ => Err(invalid("a name is null, a list or a section, as in an unfilled {{template}}")),
    }
}

/// A no-break space, pasted from a web page, cannot be seen, and the parser fails on a later line.
fn hint(text: &str) -> String {
    let line = text.lines().position(|line| line.contains(":\u{a0}"));
    line.map(|index| format!("; line {} has a no-break space after a colon", index + 1))
        .unwrap_or_default()
}

fn invalid(cause: impl std::fmt::Display) -> Fault {
    Fault::new("", format!("not valid YAML: {cause}"))
}
