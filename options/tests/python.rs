//! Holds Python's `load` and `Files` to the tables. With `UPDATE_PYTHON=1` it writes the keywords, their lines in
//! the docstring and their settings anew.

use std::{env, fs};

use shardfeed_options::{Declaration, FileSettings, GeneralSettings, SelectionSettings};

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../python/shardfeed");
const LINE_LENGTH: usize = 98;

/// As Python code.
fn default(option: &Declaration) -> String {
    match (option.python_default, option.default) {
        (Some(code), _) => code.into(),
        (None, None) => "None".into(),
        (None, Some(number)) if number.parse::<f64>().is_ok() => number.into(),
        (None, Some(text)) => format!("{text:?}"),
    }
}

fn parameter(option: &Declaration) -> String {
    let Declaration { name, python_type, .. } = option;
    let default = default(option);
    let takes_none = python_type == "Any" || python_type.ends_with("None");
    let or_none = if default == "None" && !takes_none { " | None" } else { "" };
    format!("    {name}: {python_type}{or_none} = {default},\n")
}

fn description(option: &Declaration) -> String {
    let text = match (option.python_help, option.if_unset) {
        (Some(text), _) => text.to_owned(),
        (None, Some(unset)) => format!("{}. By default, {unset}.", option.help),
        (None, None) => format!("{}.", option.help),
    };
    let mut lines = String::new();
    let mut line = format!("        {}:", option.name);
    for word in text.replace('\\', "\\\\").split(' ') {
        if line.len() + 1 + word.len() > LINE_LENGTH {
            lines += &format!("{line}\n");
            line = " ".repeat(11);
        }
        line += &format!(" {word}");
    }
    format!("{lines}{line}\n")
}

fn setting(option: &Declaration, is_for_files: bool) -> String {
    let mut value = option.name.to_owned();
    let default = default(option);
    if is_for_files && default != "None" {
        value = format!("settings.unless_default({value}, {default})");
    }
    if let Some(function) = option.python_conversion {
        value = format!("settings.{function}({value})");
    }
    format!("        {:?}: {value},\n", option.name)
}

/// Replaces what stands between the line that has `after` and the next `until`.
fn replace(code: &mut String, after: &str, until: &str, lines: String) {
    let find = |text: &str, from: usize| match code[from..].find(text) {
        Some(offset) => from + offset,
        None => panic!("the file has to have {text:?}, which marks where the options go"),
    };
    let start = find("\n", find(after, 0)) + 1;
    let end = find(until, start);
    code.replace_range(start..end, &lines);
}

/// `before` ends the docstring's line above the options. `indent` is that of the function.
fn hold(file: &str, general: &[Declaration], before: &str, indent: &str) {
    let mut files: Vec<_> =
        SelectionSettings::declarations().into_iter().chain(FileSettings::declarations()).collect();
    // As a part, `Files` has to tell what is not given from what is given as the default.
    if general.is_empty() {
        files.iter_mut().for_each(|option| option.python_default = Some("None"));
    }
    let all = || general.iter().chain(&files);
    let parameters = all().map(|option| format!("{indent}{}", parameter(option)));
    let settings = general.iter().map(|option| setting(option, false));
    let settings = settings.chain(files.iter().map(|option| setting(option, true)));
    let settings = settings.map(|line| format!("{indent}{line}"));

    let path = format!("{PACKAGE}/{file}");
    let present = fs::read_to_string(&path).unwrap();
    let mut code = present.clone();
    let after_options = if general.is_empty() { "    ) ->" } else { "    **misplaced" };
    replace(&mut code, "lines in the docstring.", after_options, parameters.collect());
    replace(&mut code, before, "    \"\"\"\n", all().map(description).collect());
    let brace = format!("{indent}    }}\n");
    replace(&mut code, "down to the closing brace.", &brace, settings.collect());

    if env::var_os("UPDATE_PYTHON").is_some() {
        fs::write(path, &code).unwrap();
    } else {
        let command = "UPDATE_PYTHON=1 cargo test --workspace --test python";
        assert!(code == present, "{file} does not match the tables of options; run `{command}`");
    }
}

#[test]
fn load_has_the_keywords_that_the_tables_declare() {
    hold("_loader/load.py", &GeneralSettings::declarations(), "available to it.", "");
}

#[test]
fn files_has_the_keywords_of_the_file_options() {
    hold("_files.py", &[], "available to it.", "    ");
}
