//! The macro that turns a table of options into code.

/// Makes a struct of settings and a struct of options, each with a field for every entry.
///
/// An entry is its help as a doc comment, its name, its [kind](crate::kinds), its default, and any
/// fields of its [`Declaration`](crate::Declaration). The default takes one of three forms:
///
/// - `name: Kind;` has none, and the field is an `Option`.
/// - `name: Kind = "text";` has the one that a user would write so.
/// - `name: Kind => expression;` computes one.
macro_rules! table {
    (
        heading: $heading:literal,
        $(#[$settings_doc:meta])*
        settings: $settings:ident,
        $(#[$options_doc:meta])*
        options: $options:ident { $($(#[$extra_doc:meta])* $extra:ident: $extra_type:ty,)* },
        $(
            $(#[doc = $help:literal])+
            $name:ident: $kind:ty $(= $default:literal)? $(=> $computed:expr)?
            $(, $property:ident: $value:expr)*;
        )*
    ) => {
        $(#[$settings_doc])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $settings {
            $(pub $name: Option<<$kind as $crate::kinds::Kind>::Value>,)*
        }

        $(#[$options_doc])*
        #[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
        pub struct $options {
            $(
                $(#[doc = $help])+
                pub $name: $crate::table::table!(@type $kind $(, $default)? $(, $computed)?),
            )*
            $($(#[$extra_doc])* pub $extra: $extra_type,)*
        }

        impl $settings {
            pub fn declarations() -> Vec<$crate::Declaration> {
                vec![$($crate::Declaration {
                    $($property: $value.into(),)*
                    ..$crate::Declaration::new::<$kind>(
                        stringify!($name),
                        concat!($($help),+),
                        None $(.or(Some($default)))?,
                    )
                }),*]
            }

            /// Takes the value that follows `key` in a config table, if that is one of these options.
            pub fn read_key<'de, Table: serde::de::MapAccess<'de>>(
                &mut self,
                key: &str,
                table: &mut Table,
            ) -> Result<bool, Table::Error> {
                match key {
                    $(stringify!($name) => {
                        self.$name = table.next_value::<$crate::kinds::Written<$kind>>()?.0
                    })*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// Takes what is not set here from `other`.
            pub fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.or(other.$name),)* }
            }

            pub fn with_defaults(self) -> $options {
                $options {
                    $(
                        $name: self.$name
                            $(.unwrap_or_else(|| $crate::kinds::default::<$kind>($default)))?
                            $(.unwrap_or_else(|| $computed))?,
                    )*
                    $($extra: Default::default(),)*
                }
            }
        }

        impl Default for $options {
            fn default() -> Self {
                $settings::default().with_defaults()
            }
        }

        impl clap::Args for $settings {
            fn augment_args(command: clap::Command) -> clap::Command {
                let declarations = Self::declarations();
                command.args(declarations.iter().map(|one| one.flag().help_heading($heading)))
            }

            fn augment_args_for_update(command: clap::Command) -> clap::Command {
                Self::augment_args(command)
            }
        }

        impl clap::FromArgMatches for $settings {
            fn from_arg_matches(flags: &clap::ArgMatches) -> Result<Self, clap::Error> {
                Ok(Self {
                    $($name: <$kind as $crate::kinds::Kind>::from_flags(flags, stringify!($name)),)*
                })
            }

            fn update_from_arg_matches(
                &mut self,
                flags: &clap::ArgMatches,
            ) -> Result<(), clap::Error> {
                *self = Self::from_arg_matches(flags)?.or(std::mem::take(self));
                Ok(())
            }
        }
    };
    (@type $kind:ty) => { Option<<$kind as $crate::kinds::Kind>::Value> };
    (@type $kind:ty, $default:expr) => { <$kind as $crate::kinds::Kind>::Value };
}
pub(crate) use table;
